"""The largest passes that a run asks of an agent, by which the agent plans its memory."""

import math

from cloud_agents.config import Settings
from cloud_agents.engine import architecture
from cloud_agents.engine.source import ModelSource
from cloud_agents.jobs import JobType, Pass, Sampling, Workload
from cloud_agents.objectives.evaluation import ANSWERS_FOR_A_ROW
from cloud_agents.objectives.leaves import LeafRule


def workload_of(config: Settings, source: ModelSource, longest: int) -> Workload:
    rule, length = LeafRule(config, source.trained_weights), min(longest, config.max_length)
    settings, costs = config.objective_settings, [config.rows_together * length]
    held_out = config.max_eval_examples if config.eval_data or config.eval_fraction else 0

    def passing(kind: JobType, examples: int, length: int, shared: int = 0) -> Pass:
        rows = examples * config.rows_together
        return Pass(kind=kind, examples=examples, rows=rows, length=length, shared=shared)

    def most_in_a_pass(examples: int, *, trains: bool) -> tuple[int, int]:
        leaves, most = rule.cut(costs * examples, prefix=0, trains=trains)
        return leaves, min(most, math.ceil(examples / leaves))

    leaves, examples = most_in_a_pass(config.global_batch, trains=not settings.has_rewards)
    if settings.has_rewards:  # A pass that trains has one prompt's answers.
        leaves, answers = rule.count(config.global_batch), settings.rows_per_example
        written = generation(config, source, length, examples, answers, config.grpo.temperature)
        assert written.sampling
        whole = written.length + written.sampling.max_new_tokens
        passes = [passing("gradient_computation", answers, whole, written.length), written]
    else:
        passes = [passing("gradient_computation", examples, length)]
        if held_out and (evaluated := most_in_a_pass(held_out, trains=False)[1]) > examples:
            passes.append(passing("evaluation", evaluated, length))
    if held_out and config.generates:
        questions = min(ANSWERS_FOR_A_ROW * config.BATCH_SIZE, math.ceil(held_out / config.jobs))
        passes.append(generation(config, source, length, questions))
    return Workload(passes=passes, leaves=leaves, levels=rule.levels(leaves))


def generation(
    config: Settings,
    source: ModelSource,
    length: int,
    prompts: int,
    count: int = 1,
    temperature: float = 0.0,
) -> Pass:
    """Return a pass that answers prompts of this length, as far as the model's context reaches."""
    context = architecture.context_of(architecture.config_of(source.recipe, source.folder))
    whole = min(length + config.max_new_tokens, context or length + config.max_new_tokens)
    new = min(config.max_new_tokens, whole - 1)
    sampling = Sampling(count=count, temperature=temperature, max_new_tokens=new, ends=[])
    return Pass(
        kind="generation", examples=prompts, rows=prompts, length=whole - new, sampling=sampling
    )
