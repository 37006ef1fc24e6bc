"""Prints a small language model's reply to the chat on standard input. It needs torch and transformers."""

import json
import sys

from transformers import pipeline

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

chat = pipeline("text-generation", MODEL)(json.load(sys.stdin), max_new_tokens=120, do_sample=False)
print(chat[0]["generated_text"][-1]["content"])
