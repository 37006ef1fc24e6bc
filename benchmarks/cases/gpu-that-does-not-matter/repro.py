from collections import deque

import torch


def smooth(frames):
    window = deque([frames[0]], maxlen=2)
    for frame in frames[1:]:
        window.append(frame)
    return sum(window) / 2


torch.compile(smooth, backend="eager", fullgraph=True)(torch.rand(4, 3))
