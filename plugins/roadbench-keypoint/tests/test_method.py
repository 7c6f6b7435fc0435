from roadbench.runs import check_method


def test_keypoint_passes_conformance_check():
    small_network = {"encoder_blocks": (1,) * 5, "decoder_width": 32, "learning_rate": 5e-3}
    report = check_method("keypoint", small_network | {"crop_px": 64, "batch_size": 4})
    assert report.passed, report
