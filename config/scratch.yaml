# A small GPT-2 from nothing, on the bytes of any text file:
#   cloud-agents train --config config/scratch.yaml data=my-book.txt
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
max_steps: 2000

learning_rate: 1e-3
min_lr: 1e-4
warmup_steps: 100
weight_decay: 0.1
adam_beta2: 0.99

output_dir: runs/scratch
eval_steps: 500
