"""Made-up timings for the choice between packed and plain weights."""

from samebits.backends.cpu import forms


def pretend_plain_wins_from(rows, monkeypatch):
    """Let any model change its form: after three steps to plain, and after twenty to packed."""

    class Probe:
        conversions = forms.Conversions(unpack=10, pack=10)

        def __init__(self, threads):
            pass

        def plain_saving(self, count):
            return 1 if count >= rows else -1

    monkeypatch.setattr(forms, "Probe", Probe)
    monkeypatch.setattr(forms, "MIN_WEIGHTS", 0)
