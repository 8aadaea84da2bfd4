"""Answers a question with SmolLM2: python chat.py QUESTION"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tensorkiln

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

tokenizer = AutoTokenizer.from_pretrained(NAME)
engine = tensorkiln.build(AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32))

question = [{"role": "user", "content": sys.argv[1]}]
prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
tokens = list(engine.generate(prompt, max_new_tokens=100, stop=[tokenizer.eos_token_id]))
print(tokenizer.decode(tokens))
