"""Draws docs/survived.png: the report of a run that loses an agent, and then its coordinator."""

import subprocess
from pathlib import Path

from harness import AGENT, Run, run_parts, shakespeare

PICTURE = Path(__file__).parents[1] / "docs/survived.png"
BROWSER = ["chromium", "--headless", "--no-sandbox", "--hide-scrollbars", "--window-size=1100,880"]


def survived(data: Path, folder: Path) -> None:
    config = shakespeare(data) | {"max_steps": 300, "warmup_steps": 20, "run_name": "shakespeare"}
    config |= {"eval_steps": 60, "max_eval_examples": 64, "global_batch_size": 6, "batch_size": 2}
    run = Run(config, folder)
    run.wait_for_step(40)
    run.processes(AGENT)[0].kill()
    run.wait_for_step(190)
    run.kill()
    run = Run(config, folder)
    run.finish()
    page = (run.output / "report.html").as_uri()
    subprocess.run([*BROWSER, f"--screenshot={PICTURE}", page], check=True, capture_output=True)


if __name__ == "__main__":
    run_parts(__doc__, survived)
