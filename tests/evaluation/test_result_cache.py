import pytest

from flyvla.config.evaluation import EvalConfig
from flyvla.datamodules.readers.flights import FlightLogReader
from flyvla.datamodules.readers.splits import SplitConfig
from flyvla.evaluation import open_loop
from flyvla.evaluation.evaluate import evaluate
from flyvla.loading import open_pilot


def test_open_loop_evaluation_resumes_unless_seed_changed(trained_policy, write_flights, tmp_path, monkeypatch):
    root = write_flights(tmp_path / "flights", "abcd")
    source = FlightLogReader(SplitConfig(str(root), held_out={"unseen": [*"abc"]}))
    predict_batch = open_loop._predict_batch
    predicted_ids = []

    def predict_or_interrupt(pilot, episodes, seed):
        predicted_ids.append(episodes[0].id)
        if len(predicted_ids) in (3, 6):
            raise KeyboardInterrupt
        return predict_batch(pilot, episodes, seed)

    def run_evaluation(output_directory, seed):
        return evaluate(
            open_pilot(trained_policy), source, EvalConfig(batch_size=1, seed=seed), output_directory, title=""
        )

    expected = run_evaluation(tmp_path / "uninterrupted", seed=0)
    monkeypatch.setattr(open_loop, "_predict_batch", predict_or_interrupt)
    for seed in (0, 1):
        with pytest.raises(KeyboardInterrupt):
            run_evaluation(tmp_path / "out", seed)
    assert run_evaluation(tmp_path / "out", seed=0) == expected
    assert predicted_ids == [*predicted_ids[:3], *predicted_ids[:3], predicted_ids[2]]
    assert not list((tmp_path / "out").glob(".*"))
