from pathlib import Path

from cloud_agents.config import load_settings

CONFIG = Path(__file__).parents[2] / "config"


def test_it_writes_the_first_recipe_with_its_data_and_overwrites_nothing(command):
    assert "cd 'my run' && cloud-agents train" in command("init", "my run").out
    written, shipped = load_settings("my run/train.yaml"), load_settings(CONFIG / "train.yaml")
    assert written.model_copy(update={"data": shipped.data}) == shipped
    assert Path("my run", written.data).read_text() == (CONFIG / "data/reminders.jsonl").read_text()

    Path("my run/train.yaml").write_text("mine")
    assert command("init", "my run").status == 2
    assert Path("my run/train.yaml").read_text() == "mine"
