# The small GPT-2 of scratch.yaml, for agents behind home connections:
#   cloud-agents train --config config/slow-link.yaml data=my-book.txt
# For another model, take these three settings along. docs/slow-links.md says when to.
mode: local
local_steps: 16
compression: int4

architecture:
  model_type: gpt2
  n_layer: 4
  n_head: 4
  n_embd: 128
  resid_pdrop: 0.0
  embd_pdrop: 0.0
  attn_pdrop: 0.0
tokenizer: bytes
max_length: 64

global_batch_size: 12
batch_size: 6
max_steps: 2000

learning_rate: 1e-3
min_lr: 1e-4
warmup_steps: 100
weight_decay: 0.1
adam_beta2: 0.99

output_dir: runs/slow-link
eval_steps: 500
