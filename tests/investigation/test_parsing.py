import gc
import time
from concurrent.futures import ThreadPoolExecutor

from repro_templates.parsing import parse_python


def test_threads_can_parse_while_the_collector_lets_them_switch():
    def parse(depth):
        return parse(depth - 1) if depth else len(parse_python("x = [f(1)]\n" * 500).body)

    gc.callbacks.append(lambda *_: time.sleep(0.0005))
    try:
        with ThreadPoolExecutor(4) as threads:
            assert list(threads.map(parse, range(8))) == [500] * 8
    finally:
        gc.callbacks.pop()
