from roadbench.leaderboard import standings
from roadbench.leaderboard.sections import build_sections
from roadbench.metrics import SCORES
from tests.records import write_record


def test_split_costs_separates_score_and_cost_columns(tmp_path):
    cost = dict.fromkeys(("calibrate_s", "score_s", "peak_memory_mb"), 1) | {"peak_gpu_memory_mb": None}
    cost |= {"train_s": None, "train_flop": 69.94e12, "predict_s": 2}
    write_record(tmp_path, [0.5], seed=7, dataset="spacenet", record_fields={"budget_flop": 70e12, "cost": cost})
    ranking, published_section = build_sections(standings(tmp_path))
    scores, costs = ranking.split_costs()
    assert list(scores.columns) == ["rank", "method", *SCORES]
    assert [cell.text.partition(" [")[0] for cell in scores.rows[0]][:3] == ["1", "m (cpu)", "50.0"]
    assert dict(zip(costs.header, (cell.text for cell in costs.rows[0]), strict=True)) == {
        **{"#": "1", "Method": "m (cpu)", "Seeds": "7", "Budget": "70 TFLOP", "Training": "-"},
        **{"Operations": "69.94 TFLOP", "Prediction": "2.0 s", "Parameters": "-", "Hardware": "-"},
    }
    assert (scores.title, scores.notes, costs.title, costs.notes) == (ranking.title, [], "", ranking.notes)
    assert published_section.split_costs() == [published_section]


def test_city_named_like_a_column_keeps_its_own_column(tmp_path):
    write_record(tmp_path, [0.25, 0.75], cities={"method": ["t0"], "north": ["t1"]})
    _, city_section = build_sections(standings(tmp_path))
    assert city_section.header == ["Method", "method (1)", "north (1)"]
    assert [cell.text for cell in city_section.rows[0]] == ["m (cpu)", "25.0", "75.0"]
