"""A chat that streams its answers, and keeps its cache from turn to turn.

Give the questions as arguments, or type them.
"""

import sys
from collections.abc import Iterable
from typing import Any

import transformers
import treadle.transformers

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def shared_length(a: list[int], b: list[int]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def main(questions: Iterable[str]) -> None:
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(NAME)
    original = transformers.AutoModelForCausalLM.from_pretrained(NAME)
    model = treadle.transformers.compile(original, weights="int8", precision="int8")
    streamer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    cache, messages = transformers.DynamicCache(), []
    tokens: list[int] = []
    for question in questions:
        messages.append({"role": "user", "content": question.strip()})
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        prompt = inputs["input_ids"][0].tolist()
        # The tokenizer may split an earlier answer in another way than the model wrote it.
        cache.crop(min(shared_length(tokens, prompt) - cache.get_seq_length(), 0))
        tokens = model.generate(**inputs, cache=cache, streamer=streamer, max_new_tokens=200)[0].tolist()
        messages.append({"role": "assistant", "content": tokenizer.decode(tokens[len(prompt) :], True)})


if __name__ == "__main__":
    main(sys.argv[1:] or sys.stdin)
