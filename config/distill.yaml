# Teaches a small chat model to choose its words as a larger one does.
model_id: HuggingFaceTB/SmolLM2-135M-Instruct
lora: {r: 16, alpha: 32}

objective: distill
distill:
  teacher: HuggingFaceTB/SmolLM2-360M-Instruct

data: config/data/facts.jsonl
eval_data: config/data/facts-test.jsonl

# The teacher goes over the rows only once, however many epochs follow.
num_epochs: 2
learning_rate: 5e-4

output_dir: runs/distill
