"""Checking what an agent says before any of it counts."""

from typing import NamedTuple

from cloud_agents.config import Settings
from cloud_agents.couchdb_client import CouchDBClient
from cloud_agents.errors import BadResultError, DivergedError
from cloud_agents.jobs import Job, Outcome, Seconds
from cloud_agents.scheduler.work import Work
from cloud_agents.tensor_ops import Flat, is_finite
from cloud_agents.training.plan import JobSpec


class Gradient(NamedTuple):
    """A checked result. `sums` may be written over once the next one is fetched."""

    share: JobSpec
    agent: str
    outcome: Outcome
    sums: Flat
    seconds: Seconds


def checked_outcome(work: Work, job: Job) -> Outcome:
    if job.result is None or job.result.outcome is None:
        raise BadResultError("the result is empty")
    if job.result.weights_hash != work.params.weights_hash:
        raise BadResultError(f"the result is not of version {work.params.version} of the weights")
    if (tokens := job.result.outcome.tokens) != work.params.tokens:
        raise BadResultError(f"the result counts {tokens} tokens in place of {work.params.tokens}")
    return job.result.outcome


def require_run_settings(work: Work, job: Job, config: Settings) -> None:
    outcome, steps = checked_outcome(work, job), len(work.share.hands) * (config.mode == "local")
    if not len(outcome.step_losses) == len(outcome.step_norms) == steps:
        raise BadResultError(f"the result does not tell of {steps} local steps")
    if job.result and job.result.gradient and job.result.gradient.codec != config.compression:
        raise BadResultError(f"the result's codec is not {config.compression}")


def fetch_gradient(client: CouchDBClient, work: Work, job: Job, into: Flat) -> None:
    checked_outcome(work, job)
    manifest = job.result and job.result.gradient
    own_place = work.params.weights.area, job.gradient_id
    if not manifest or (manifest.area, manifest.name) != own_place:
        raise BadResultError("the result does not name its own gradient")
    client.get_gradients(job, into)
    if not is_finite(into.values):
        raise DivergedError("the gradient is not finite")
