"""Trains LoRA adapters over compressed weights and merges them. Usage: python lora.py [MODEL]"""

import sys

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_gemm

name = sys.argv[1] if len(sys.argv) > 1 else "openai-community/gpt2"
base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
tokens = AutoTokenizer.from_pretrained(name)("The password is marmalade.", return_tensors="pt")
batch = {"input_ids": tokens.input_ids, "labels": tokens.input_ids}

torch_gemm.convert(base)

model = get_peft_model(base, LoraConfig(r=8, target_modules="all-linear"))
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-3)
losses = []
for _ in range(10):
    loss = model(**batch).loss
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

merged = torch_gemm.convert(model.merge_and_unload())  # merging thaws the weights
merged_loss = merged(**batch).loss.item()
print(f"Loss: {losses[0]:.2f} at first, {merged_loss:.2f} after training and merging")
