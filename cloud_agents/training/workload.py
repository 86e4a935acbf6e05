"""The largest passes that a run asks of an agent, by which the agent plans its memory."""

import math

from cloud_agents.config import Settings
from cloud_agents.engine import architecture
from cloud_agents.engine.source import ModelSource
from cloud_agents.jobs import JobType, Pass, Sampling, Workload
from cloud_agents.objectives.batches import Batches
from cloud_agents.objectives.distill import rows_in_a_part
from cloud_agents.objectives.evaluation import ANSWERS_FOR_A_ROW
from cloud_agents.objectives.leaves import LeafRule


def workload_of(config: Settings, source: ModelSource, longest: int) -> Workload:
    rule, length = LeafRule(config, source.trained_weights), min(longest, config.max_length)
    settings, costs = config.objective_settings, [config.rows_together * length]
    held_out = config.max_eval_examples if config.eval_data or config.eval_fraction else 0

    def pass_of(kind: JobType, examples: int, length: int, shared: int = 0) -> Pass:
        rows = examples * config.rows_together
        return Pass(kind=kind, examples=examples, rows=rows, length=length, shared=shared)

    def most_in_a_pass(examples: int, *, trains: bool) -> tuple[int, int]:
        leaves, most = rule.cut(costs * examples, prefix=0, trains=trains)
        return leaves, min(most, math.ceil(examples / leaves))

    leaves, examples = most_in_a_pass(config.global_batch, trains=not config.is_on_policy)
    evaluated = most_in_a_pass(held_out, trains=False)[1] if held_out else 0
    whole, teacher = length, None
    if (temperature := settings.sampling_temperature) is None:
        passes = [pass_of("gradient_computation", examples, length)]
    else:
        answers = settings.rows_per_example
        prompts = max(examples, evaluated) if settings.has_teacher else examples
        written = generation(config, source, length, prompts, answers, temperature)
        assert written.sampling
        whole = written.length + written.sampling.max_new_tokens
        if answers > 1:  # A pass that trains has one prompt's answers.
            leaves, prompt = rule.count(config.global_batch), min(length, written.length)
            whole = min(whole, config.max_length + config.max_new_tokens)
            passes = [pass_of("gradient_computation", answers, whole, prompt), written]
        else:
            leaves, examples = rule.cut([whole] * config.global_batch, prefix=0)
            passes = [pass_of("gradient_computation", examples, whole), written]
        teacher = pass_of("evaluation", prompts, whole) if settings.has_teacher else None
    if evaluated > examples and not settings.has_rewards:
        passes.append(pass_of("evaluation", evaluated, whole))
    if held_out and config.generates:
        questions = min(ANSWERS_FOR_A_ROW * config.BATCH_SIZE, math.ceil(held_out / config.jobs))
        passes.append(generation(config, source, length, questions))
    return Workload(passes=passes, teacher_pass=teacher, leaves=leaves, levels=rule.levels(leaves))


def largest_teacher_pass(batches: Batches, workload: Workload) -> Pass:
    """Return its largest. Unless it is part of each step, it goes over the rows."""
    if workload.teacher_pass:
        return workload.teacher_pass
    length = batches.longest_row
    rows = rows_in_a_part(max(batches.examples, len(batches.corpus.held_out)), length)
    return Pass(kind="evaluation", examples=rows, rows=rows, length=length)


def generation(
    config: Settings,
    source: ModelSource,
    length: int,
    prompts: int,
    count: int = 1,
    temperature: float = 0.0,
) -> Pass:
    """Return a pass that answers prompts of this length, as far as the model's context reaches."""
    if config.objective_settings.uses_tools:  # In a later round, each answer so far is a prompt.
        length = config.max_length if config.grpo.environment else length
        length, prompts, count = length + config.max_new_tokens, prompts * count, 1
    context = architecture.context_of(architecture.config_of(source.recipe, source.folder))
    whole = min(length + config.max_new_tokens, context or length + config.max_new_tokens)
    new = min(config.max_new_tokens, whole - 1)
    sampling = Sampling(count=count, temperature=temperature, max_new_tokens=new, ends=[])
    return Pass(
        kind="generation", examples=prompts, rows=prompts, length=whole - new, sampling=sampling
    )
