"""The example that trains a ternary model, at a tiny size."""

import pytest

pytest.importorskip("optax")

import train_ternary


def test_it_learns_and_packs_to_the_same_loss(tmp_path, capsys):
    text = tmp_path / "text"
    text.write_text("the quick brown fox jumps over the lazy dog " * 300)
    sizes = ["--width", "128", "--depth", "1", "--steps", "40", "--batch", "32"]
    losses = train_ternary.main(["--text", str(text), *sizes])
    assert losses.trained < losses.letter_counts / 4
    assert losses.packed == pytest.approx(losses.trained, abs=1e-3)
    assert "QArray(ternary[128, 128]" in capsys.readouterr().out
