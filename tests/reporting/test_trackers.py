"""`report_to`, with the real libraries: Weights & Biases offline, and MLflow in a local file."""

import json
import socket

import pytest

pytestmark = pytest.mark.two_jobs


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb"))
    monkeypatch.setattr("cloud_agents.reporting.trackers.LAST_SECONDS", 200)


def in_mlflow():
    from mlflow import MlflowClient

    client = MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("cloud-agents").experiment_id])
    history = client.get_metric_history(run.info.run_id, "loss")
    return run, sorted((each.step, each.value) for each in history)


def in_wandb(path):
    """Return the steps and losses in an offline run's file, which is a log of protobuf records."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, place, record, found = path.read_bytes(), 7, b"", []
    while place + 7 <= len(data):
        size, kind = int.from_bytes(data[place + 4 : place + 6], "little"), data[place + 6]
        record, place = record + data[place + 7 : place + 7 + size], place + 7 + size
        if kind in (1, 4):
            items, record = Record.FromString(record).history.item, b""
            line = {each.key or each.nested_key[0]: json.loads(each.value_json) for each in items}
            found += [(line["step"], line["loss"])] if "loss" in line else []
    return found


def test_a_resumed_run_continues_its_run_in_each_tracker(lab):
    lab.train_until(3, report_to=["wandb", "mlflow"])
    lab.add_agent()
    lab.train(report_to=["wandb", "mlflow"])
    run, losses = in_mlflow()
    assert losses == lab.losses()
    assert (run.info.status, run.data.params["num_epochs"]) == ("FINISHED", "2")
    assert lab.settings["couchdb_password"] not in str(run.data.params)
    assert "labels" not in run.data.params
    first, second = sorted(lab.output.glob("wandb/offline-*/*.wandb"))
    assert first.name == second.name
    assert in_wandb(first) + in_wandb(second) == lab.losses()


def test_a_tracker_that_never_answers_holds_up_nothing_and_catches_up(lab, calm, monkeypatch):
    lab.add_agent()
    with socket.create_server(("127.0.0.1", 0)) as silent, monkeypatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{silent.getsockname()[1]}")
        patch.setattr("cloud_agents.reporting.trackers.LAST_SECONDS", 1)
        assert lab.train(report_to="mlflow")["weights_sha256"] == calm["weights_sha256"]
    lab.train(report_to="mlflow")
    assert in_mlflow()[1] == calm["losses"]
