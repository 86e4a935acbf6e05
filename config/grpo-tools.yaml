# Teaches a small chat model to look a number up with the right tool, by rewards alone.
model_id: HuggingFaceTB/SmolLM2-135M-Instruct
lora: {r: 16, alpha: 32}
chat_template: chatml

objective: grpo
grpo:
  tools: [config/shop.py:stock, config/shop.py:price]
  max_tool_rounds: 2
  num_generations: 4
rewards: number
# This counts a whole episode, with its results.
max_new_tokens: 64

data: config/data/shop.jsonl
eval_data: config/data/shop-test.jsonl

# Each of a step's 8 prompts gets 4 episodes.
global_batch_size: 8
max_steps: 12
learning_rate: 3e-4
lr_scheduler: constant

output_dir: runs/grpo-tools
