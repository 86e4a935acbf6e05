"""The views that Fauxton lists. CouchDB builds one only when somebody opens it."""

from cloud_agents.pool.documents import Json, Rules

_IS_WORK = 'doc.job_type && doc.job_type !== "model_update"'
_JOB = "{status: doc.status, agent: doc.agent, step: doc.params.step, finished: doc.finished_at}"
_FAILURE = "{error: doc.result && doc.result.error, agent: doc.agent, finished: doc.finished_at}"
_AGENT = "{state: doc.state, machine: doc.machine, device: doc.device, heard: doc.updated_at}"


def _design(name: str, **views: tuple[str, str, str]) -> Json:
    maps = {
        view: {"map": f"function (doc) {{\n  if ({when}) {{\n    emit({key}, {value});\n  }}\n}}"}
        for view, (when, key, value) in views.items()
    }
    return {"_id": f"_design/{name}", "autoupdate": False, "views": maps}


VIEWS: dict[Rules, Json] = {
    "jobs": _design(
        "jobs",
        by_status=(_IS_WORK, "doc.status", _JOB),
        by_step=(_IS_WORK, "doc.params.step", _JOB),
        by_agent=(f"{_IS_WORK} && doc.agent", "doc.agent", _JOB),
        failed=('doc.status === "failed"', "doc.params.step", _FAILURE),
    ),
    "pool": _design("agents", by_name=("doc.device && doc.state", "doc.name", _AGENT)),
}
