# Teaches a small chat model to keep to a limit of ten words, by rewards alone.
model_id: HuggingFaceTB/SmolLM2-135M-Instruct
lora: {r: 16, alpha: 32}

objective: grpo
rewards: [config/rewards.py:obeys, config/rewards.py:sentence]
max_new_tokens: 16

data: config/data/topics.jsonl
eval_data: config/data/topics-test.jsonl

# Each of a step's 4 prompts gets 8 answers.
global_batch_size: 4
max_steps: 14
learning_rate: 3e-4
lr_scheduler: constant

output_dir: runs/grpo
