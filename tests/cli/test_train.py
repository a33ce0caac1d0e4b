"""``sb3-rvs train`` and its report."""

import math
import re
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from sb3_rvs import AutoLearner, OfflineEstimate, load_dataset
from sb3_rvs.cli.main import main
from sb3_rvs.cli.report import Estimates, describe_outcome
from sb3_rvs.evaluation.differences import ActionComparison
from sb3_rvs.evaluation.offline import StepCoverage

MARKUP = "<script>alert(1)</script>"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags |= {tag, *(name for name, _ in attributes)}

    def handle_data(self, data):
        self.text += f"{data}\n"


def test_train_writes_a_better_policy_and_a_report_in_which_text_stays_text(tmp_path, capsys):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"zone": rng.choice([MARKUP, "Köln"], 2000), "offer": rng.choice(["<b>", "mail"], 2000)})
    table["reward"] = ((table.zone == MARKUP) == (table.offer == "mail")) + rng.normal(0, 0.3, 2000)
    table.to_csv(source := tmp_path / "log.csv", index=False)
    roles = [
        "--column",
        "observations",
        "zone",
        "--column",
        "actions",
        "offer",
        "--column",
        "episode",
        "row",
        "--updates",
        "100",
    ]
    assert main(arguments := ["train", str(source), str(tmp_path / "out"), *roles]) == 0

    model = AutoLearner.load(tmp_path / "out/model.zip")
    assert model.predict(pd.DataFrame({"zone": [MARKUP, "Köln"]}), deterministic=True)[0].tolist() == ["mail", "<b>"]
    page = Page(tmp_path / "out/report.html")
    assert not page.tags & {"script", "b", "src", "href"} and str(tmp_path) not in page.text
    assert f"zone = {MARKUP}" in page.text and "mail (100%)" in page.text and "The new policy is better" in page.text
    values = [float(value) for value in re.findall(r"^(\S+), 95% interval", page.text, re.MULTILINE)]
    assert values == pytest.approx([0.5, 1], abs=0.06)

    saved = (tmp_path / "out/model.zip").read_bytes()
    assert main(arguments) == 1 and "model.zip exists" in capsys.readouterr().err
    assert (tmp_path / "out/model.zip").read_bytes() == saved


def test_report_without_rewards_says_why_it_has_no_estimate(tmp_path):
    values = np.random.default_rng(0).normal(size=(200, 2))
    np.savez(tmp_path / "log.npz", observations=values, actions=values, timeouts=np.arange(200) % 10 == 9)
    assert main(["train", str(tmp_path / "log.npz"), str(tmp_path), "--updates", "2"]) == 0
    text = Page(tmp_path / "report.html").text
    assert "cannot show whether" in text and "has no rewards" in text and "action[1]" in text


@pytest.mark.parametrize(
    ("low", "high", "is_reliable", "expected"),
    [
        (3, 4, True, "is better"),
        (-2, -1, True, "is worse"),
        (0.5, 4, True, "cannot show"),
        (3, 4, False, "cannot show"),
    ],
)
def test_conclusion_needs_reliable_intervals_that_do_not_overlap(low, high, is_reliable, expected):
    policy = OfflineEstimate(low, low, high, is_reliable, "", "", 1, 1, None)
    assert describe_outcome(Estimates(policy, OfflineEstimate(0, 0, 1, True, "", "", 1, 1, None)))[0].count(expected)


def test_largest_difference_is_the_segment_in_which_the_policy_differs():
    stock = np.where(np.arange(400) < 40, math.nan, np.arange(400))
    table = pd.DataFrame({"stock": stock, "dose": np.tile([-0.5, 0.5], 200), "episode": 0})
    data = load_dataset(table, columns={"observations": ["stock"], "actions": "dose"})
    sample = StepCoverage(np.arange(400), data.actions + np.isnan(stock)[:, None], ~np.isnan(stock))
    (first,) = ActionComparison(data, sample).find_largest_differences(2)
    assert first == ("stock is missing", "dose", 40, 2, "0 ± 0.5", "1 ± 0.5", 0)


def test_readme_spreadsheet_example_runs_as_written(tmp_path, monkeypatch):
    rng, shape = np.random.default_rng(0), 240
    table = {"store": np.arange(shape) // 12, "stock": rng.integers(4, size=shape), "profit": rng.normal(size=shape)}
    table |= {"season": rng.choice(["summer", "winter"], shape), "order": rng.choice([0, 4, 8], shape)}
    monkeypatch.chdir(tmp_path)
    pd.DataFrame(table).to_csv("orders.csv", index=False)
    readme, namespace = (Path(__file__).parents[2] / "README.md").read_text(encoding="utf-8"), {}
    exec(re.search(r"```py\n(.*?)```", readme, re.DOTALL)[1].replace("20_000", "2"), namespace)
    assert namespace["orders"][0] in (0, 4, 8) and namespace["estimate"].horizon == 12


@pytest.mark.parametrize(
    ("source", "roles", "expected_value"),
    [
        ("rllib", "", 86.0),  # 20 episodes of 200 steps and one of 137, with a reward of 1 per step
        ("open_bandit/bts.csv.gz", "observations position user*,actions item_id,rewards click,episode row", 0.0042),
    ],
)
def test_train_reports_on_real_logs(source, roles, expected_value, real_data, tmp_path):
    options = [word for role in filter(None, roles.split(",")) for word in ("--column", *role.split())]
    assert main(["train", str(real_data / source), str(tmp_path), "--updates", "5", *options]) == 0
    text = Page(tmp_path / "report.html").text
    assert float(re.search(r"(\S+), 95% interval", text)[1]) == pytest.approx(expected_value, rel=0.01)
    assert "cannot show whether" in text and AutoLearner.load(tmp_path / "model.zip").num_timesteps == 5
