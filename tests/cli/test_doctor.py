from nnunet_axial.analysis import trials
from tests.tiny import CPU


def test_a_fault_is_named_with_its_remedy_and_no_path_or_case_is(cli, dataset, monkeypatch):
    monkeypatch.delenv("nnUNet_results")
    outcome = cli("doctor", "--device", "cpu")
    verdicts = [line.split()[0] for line in outcome.output.splitlines() if line.startswith(("ok", "FAIL"))]
    assert outcome.code == 1 and verdicts == ["ok", "ok", "ok", "FAIL", "ok", "ok", "ok"], outcome.output
    assert "export nnUNet_results=" in outcome.output
    assert str(dataset.raw.parent) not in outcome.output and dataset.case_ids[0] not in outcome.output


def test_a_kernel_that_computes_wrongly_is_found(monkeypatch):
    exact, outcome = trials._outcome(trials.AabtsRecipe(precision="fp32"), CPU), trials._outcome

    def on_a_broken_device(recipe, device):
        return exact if recipe.precision == "fp32" else outcome(trials.AabtsRecipe(precision="fp32"), CPU)

    monkeypatch.setattr(trials, "_outcome", on_a_broken_device)
    assert trials.agreement_with_cpu(CPU).is_close
    monkeypatch.setattr("nnunet_axial.networks.self_attention.attend", lambda q, k, v, _: q + k + v)
    assert not trials.agreement_with_cpu(CPU).is_close


def test_both_sides_of_the_race_run():
    step, prediction = trials.race_against_stock(CPU, 8)
    assert min(step.our_seconds, step.stock_seconds, prediction.our_seconds, prediction.stock_seconds) > 0
