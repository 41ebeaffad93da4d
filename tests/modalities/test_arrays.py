import csv
import pickle
import re
from pathlib import Path

import datasets
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from torch.testing import assert_close
from transformers import AutoImageProcessor, AutoModelForImageClassification

from hf_dgsam import leave_one_domain_out, load_domain_dataset
from hf_dgsam.errors import UsageError
from tests import stand_ins
from tests.helpers import make_trainer, read_json, same_state, trained

LAST = {"photometric": "minisblack", "planarconfig": "contig"}
WRITERS = {
    "npy": lambda path, array: np.save(f"{path}.npy", array),
    "npy, channels last": lambda path, array: np.save(f"{path}.npy", np.moveaxis(array, 0, -1).astype(">f8")),
    "npz": lambda path, array: np.savez_compressed(f"{path}.npz", array),
    "npz among others": lambda path, array: np.savez(f"{path}.npz", year=np.array(2011), x=array),
    "tiff": lambda path, array: tifffile.imwrite(f"{path}.tif", np.moveaxis(array, 0, -1), **LAST),
    "tiff as tifffile guesses": lambda path, array: tifffile.imwrite(f"{path}.tif", np.moveaxis(array, 0, -1)),
    "tiff in pages, compressed": lambda path, array: tifffile.imwrite(f"{path}.tif", array, compression="lzw"),
    "tiff in planes": lambda path, array: tifffile.imwrite(
        f"{path}.TIFF", array, **LAST | {"planarconfig": "separate"}
    ),
}


def write_bands(root="bands", writer=WRITERS["npy"], side=16):
    rng, arrays = np.random.default_rng(0), []
    for site, label, row in np.ndindex(3, 2, 3):
        (folder := Path(root, f"site{site}", "ab"[label])).mkdir(parents=True, exist_ok=True)
        arrays.append(stand_ins.bands(rng, label, shift=site, side=side))
        writer(folder / str(row), arrays[-1])
    return np.stack(arrays)


@pytest.mark.parametrize("writer", WRITERS)
def test_each_format_gives_its_values_by_the_statistics_of_the_training_rows(writer, models):
    arrays = write_bands(writer=WRITERS[writer])
    splits = leave_one_domain_out(load_domain_dataset("bands"), "site2", validation_fraction=0)
    trainer = make_trainer(models["resnet"], splits["train"], image_size=16)
    mean, std = (each(arrays[:12].astype(float), axis=(0, 2, 3), keepdims=True) for each in (np.mean, np.std))
    seen = trainer.reader_for(splits["test"]).read_finished(range(6))["pixel_values"]
    np.testing.assert_allclose(seen, (arrays[12:] - mean) / std, atol=1e-3)


def test_a_scan_keeps_its_absolute_intensity_on_request(models):
    for site, label in np.ndindex(2, 2):
        (folder := Path("scans", f"site{site}", "ab"[label])).mkdir(parents=True)
        Image.fromarray((np.eye(16) * 100 + 1000 * label).astype(np.uint16)).save(folder / "0.png")

    def first_two(**options):
        data = load_domain_dataset("scans", **options)
        return (
            make_trainer(models["resnet"], data, image_size=16).reader_for(data).read_finished([0, 1])["pixel_values"]
        )

    assert torch.equal(*first_two(as_arrays=False))  # as RGB, each image is stretched by itself
    low, high = first_two(as_arrays=True)
    assert low.shape == (1, 16, 16) and (high - low).min() > 1.9


def test_augmentation_moves_the_pixels_and_keeps_their_values(models):
    write_bands()
    data = load_domain_dataset("bands")
    reader = make_trainer(models["resnet"], data, image_size=16, random_crop=False).reader_for(data)
    plain, views = reader.read([0])["_pixels"][0], reader.read([0] * 9, [[seed] for seed in range(9)])["_pixels"]
    assert {torch.equal(view, plain) - torch.equal(view, plain.flip(-1)) for view in views} == {1, -1}
    cropped = make_trainer(models["resnet"], data, image_size=16).reader_for(data).read([0], [[0]])["_pixels"][0]
    assert not torch.equal(cropped.sort().values, plain.sort().values) and cropped[7].max() <= plain[7].max()


@pytest.mark.parametrize("channels", [1, 6])
def test_the_first_layer_answers_repeated_channels_as_it_answered_rgb(channels, models):
    rows = [{"array": np.ones((channels, 32, 32)) * row, "label": row % 2, "domain": "a"} for row in range(4)]
    data = load_domain_dataset(datasets.Dataset.from_list(rows), as_arrays=True)
    before, after = (
        AutoModelForImageClassification.from_pretrained(models["vit"]),
        make_trainer(models["vit"], data).model,
    )
    rgb = torch.randn(2, min(3, channels), 32, 32).expand(2, 3, 32, 32)
    given = rgb[:, :1] if channels == 1 else rgb.repeat(1, 2, 1, 1)
    assert_close(
        after.vit.embeddings.patch_embeddings(given), before.vit.embeddings.patch_embeddings(rgb), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("kind", ["vit", "resnet", "dinov2", "timm", "timm_vit"])
def test_the_cards_code_and_the_commands_give_the_reported_scores(kind, models, train, cli):
    arrays = write_bands(side=20)
    arrays[12, 3, :2] = np.nan
    np.save("bands/site2/a/0.npy", arrays[12])
    notices = train("--dataset_name", "bands", "--model_name_or_path", models[kind], "--test_domain", "site2").err
    assert "not finite, which count as their channel's mean: site2/a/0.npy" in notices
    code, losses = re.search(r"```python\n(.*?)```", Path("run/README.md").read_text(), re.S)[1], []
    for row in range(12, 18):
        np.save("image.npy", arrays[row])
        exec(code, found := {})
        losses.append(-found["logits"].log_softmax(1)[0, int(row >= 15)].item())
    reported = read_json("run/all_results.json")["test_loss"]
    assert np.mean(losses) == pytest.approx(reported, rel=1e-4)
    if not kind.startswith("timm"):
        stock = AutoImageProcessor.from_pretrained("run")(
            arrays[17], input_data_format="channels_first", return_tensors="pt"
        )
        assert_close(found["model"](**stock).logits, found["logits"], atol=1e-4, rtol=1e-4)

    saved = ["--model_name_or_path", "run", "--dataset_name"]
    cli("evaluate", *saved, "bands", "--domains", "site2", "--output", "scores.json", "--html", "page.html")
    assert read_json("scores.json")["test_loss"] == pytest.approx(reported, rel=1e-4)
    cli("predict", *saved, "image.npy")
    with open("predictions.csv") as file:
        assert -np.log(float(next(csv.DictReader(file))["score_b"])) == pytest.approx(losses[-1], abs=1e-4)


def test_a_model_of_arrays_and_one_of_rgb_refuse_each_others_data(train, cli, image_folder):
    write_bands()
    train("--dataset_name", "bands", "--output_dir", "of_arrays")
    train()
    for model, data, message in (
        ("of_arrays", image_folder, "it has 3 channels, and the model takes 8"),
        ("run", "bands", "not trained on arrays"),
    ):
        assert message in cli("predict", "--model_name_or_path", model, "--dataset_name", data, status=2).err


def test_a_table_of_arrays_resumes_exactly_and_notices_a_changed_file(models):
    write_bands()
    files = sorted(Path("bands").rglob("*.npy"))
    Path("t.csv").write_text(
        "file,label,domain\n" + "\n".join(f"{f},{n / 7},{f.parts[1]}" for n, f in enumerate(files))
    )
    settings = {"output_dir": "run", "save_strategy": "steps", "save_steps": 2, "learning_rate": 0.01}
    data = load_domain_dataset("t.csv")
    assert data["file"][0] == str(files[0])
    whole = trained(models["timm"], data, **settings).model
    (resumed := make_trainer(models["timm"], data, **settings)).train("run/checkpoint-2")
    assert same_state(resumed.model, whole)
    np.save(files[3], np.load(files[3]) + np.float32(1e-3))
    with pytest.raises(UsageError, match="training images"):
        make_trainer(models["timm"], load_domain_dataset("t.csv"), **settings).train("run/checkpoint-2")


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("unpickled").absolute(),)


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("x.npy", lambda path: np.save(path, np.array([Payload()])), "cannot be read"),
        ("x.npz", lambda path: np.savez(path, x=np.array([Payload()])), "cannot be read"),
        ("x.npy", lambda path: path.write_bytes(pickle.dumps(Payload())), "cannot be read"),
        ("x.npz", lambda path: np.savez(path, a=np.ones((4, 4)), b=np.ones((4, 4))), "save the image alone"),
        ("x.npy", lambda path: np.save(path, np.ones(5)), "two or three axes"),
        ("x.npy", lambda path: np.save(path, np.ones((7, 16, 16))), "other arrays have 8 channels"),
        ("x.npy", lambda path: np.lib.format.open_memmap(path, "w+", "u1", (8, 5000, 5000)), "more than the limit"),
    ],
)
def test_a_bad_file_is_named_and_no_pickle_is_loaded(name, write, message):
    write_bands()
    write(Path("bands/site1/a", name))
    with pytest.raises(UsageError, match=message) as raised:
        load_domain_dataset("bands")
    assert f"site1/a/{name}" in str(raised.value) and not Path("unpickled").exists()


def test_a_cube_needs_its_channel_axis():
    write_bands(side=8)
    with pytest.raises(UsageError, match="Set channel_axis"):
        load_domain_dataset("bands")
    assert "array" in load_domain_dataset("bands", channel_axis="last").column_names


def test_arrays_beside_images_change_nothing_and_a_preview_does_not_hide_arrays():
    for path in list(stand_ins.write_images(Path("pictures")).rglob("*.png")):
        np.save(path.with_suffix(".npy"), np.ones((4, 4)))
    assert "image" in load_domain_dataset("pictures").column_names
    write_bands()
    Image.new("RGB", (4, 4)).save("bands/preview.png")
    assert len(load_domain_dataset("bands")["array"]) == 18


def test_a_fourth_band_that_is_taken_for_transparency_gets_a_notice(caplog):
    write_bands(writer=lambda path, array: tifffile.imwrite(f"{path}.tif", array[:4].T.astype("u2"), photometric="rgb"))
    assert "image" in load_domain_dataset("bands").column_names and "set as_arrays" in caplog.text


def test_a_tables_arrays_are_taken_on_request_and_left_alone_if_they_are_no_images(caplog):
    np.save("bands.npy", np.ones((8, 4, 4)))
    np.save("embedding.npy", np.ones(5))
    Image.new("RGB", (4, 4)).save("preview.png")
    Path("both.csv").write_text("scan,thumb,label,domain\nbands.npy,preview.png,a,b")
    assert "image" in load_domain_dataset("both.csv").column_names and "set as_arrays" in caplog.text
    assert Path(load_domain_dataset("both.csv", as_arrays=True)["array"][0]).name == "bands.npy"
    for file, options in (("embedding.npy", {}), ("bands.npy", {"as_arrays": False})):
        Path("own.csv").write_text(f"own,label,domain\n{file},a,b")
        assert load_domain_dataset("own.csv", **options).column_names == ["own", "domain", "label"]
