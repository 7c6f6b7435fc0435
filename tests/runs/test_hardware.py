import pytest
import torch

from roadbench.errors import SettingsError
from roadbench.runs import hardware


def test_mps_is_used_only_when_requested_and_available(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert (hardware.select_device("mps"), hardware.select_device("auto")) == ("mps", "cpu")
    assert (hardware.describe_hardware("mps").gpu, hardware.get_peak_gpu_memory_mb("mps")) == ("Apple GPU (MPS)", None)

    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(SettingsError, match="'mps' is not available"):
        hardware.select_device("mps")
