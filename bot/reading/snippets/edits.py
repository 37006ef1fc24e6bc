"""Edits that a post's sentences say its script needs in order to fail."""

import re

SENTENCE_END = re.compile(r"\.\s|\n\n")
LONGEST_SENTENCE = 500
IS_NO_CONDITION = re.compile(r"\b(?:fix|work|pass|avoid|also|too\b|still|same|away|disappear)")
SETS = re.compile(r"\b(?:[Ss]et|[Cc]hang|[Ss]witch|[Ff]lip)\w{0,4} [^`]{0,20}`(\w+)(?: ?= ?|` to `)([^`]+)`")
READS_A_VARIABLE = re.compile(r"""(?:environ(?:\.get\(|\[)|getenv\()["']([A-Z]\w{1,80})["'](?!\] ?=[^=])""")
SET_BY_A_LAUNCHER = {"RANK", "LOCAL_RANK", "WORLD_SIZE"}
FAILS = re.compile(r"\b(?:fail|break|crash|error|rais|trigger|wrong|incorrect|repro)")


def says_to_uncomment(words: str) -> bool:
    return any(re.search("un-?comment", sentence.lower()) for sentence in _conditions(words))


def names_its_variable(words: str, script: str) -> bool:
    """Tell whether the words speak of an environment variable that the script reads."""
    return bool(set(READS_A_VARIABLE.findall(script)) & set(re.findall(r"\w+", words)) - SET_BY_A_LAUNCHER)


def says_to_set(words: str, script: str) -> bool:
    """Whether a name of the script is to get a value that it doesn't have there."""
    code = script.replace(" ", "").replace("'", '"')
    return any(
        f"{name}=" in code and f"{name}={value}".replace(" ", "").replace("'", '"') not in code
        for sentence in _conditions(words)
        if FAILS.search(sentence.lower())
        for name, value in SETS.findall(sentence)
    )


def _conditions(words: str) -> list[str]:
    sentences = (sentence[:LONGEST_SENTENCE] for sentence in SENTENCE_END.split(words))
    return [sentence for sentence in sentences if not IS_NO_CONDITION.search(sentence.lower())]
