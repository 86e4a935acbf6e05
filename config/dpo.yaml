# Teaches a small chat model to prefer the number that was asked for to the other one.
model_id: HuggingFaceTB/SmolLM2-135M-Instruct
lora: {r: 16, alpha: 32}

objective: dpo

data: config/data/pairs.jsonl
eval_data: config/data/pairs-test.jsonl

# For thousands of pairs, 1e-5 is the usual rate.
learning_rate: 5e-4
global_batch_size: 8

output_dir: runs/dpo
