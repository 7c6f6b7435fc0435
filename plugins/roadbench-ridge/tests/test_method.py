from roadbench.runs import check_method


def test_ridge_passes_conformance_check():
    report = check_method("ridge")
    assert report.passed, report
