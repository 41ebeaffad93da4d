import dataclasses
from pathlib import Path

import datasets
import pytest

from hf_dgsam import leave_one_domain_out, load_domain_dataset
from hf_dgsam.data.readers.benchmarks import BENCHMARKS
from hf_dgsam.data.tables.provenance import read_provenance
from tests.stand_ins import write_images

CLASSES = ("The_Eiffel_Tower", "empty", "train")


def summary(data):
    held_out = leave_one_domain_out(data, data.features["domain"].names[0], seed=1)
    parts = [(row["domain"], row["label"], row["image"].tobytes()) for row in held_out["validation"]]
    return data.features["domain"].names, data.features["label"].names, len(data), parts


def parquet_repository(folder, name):
    """The schema of the Hub copy, with its rows, and its classes, in another order than on disk."""
    files = sorted(folder.glob("*/*/*"), reverse=True)
    columns = {
        "image": [{"bytes": file.read_bytes(), "path": file.name} for file in files],
        "domain": [file.parts[-3] for file in files],
        "label": [file.parts[-2] for file in files],
    }
    features = {
        "image": datasets.Image(),
        "domain": datasets.Value("string"),
        "label": datasets.ClassLabel(names=list(CLASSES[::-1])),
    }
    if name == "domain_net":
        columns["image_path"] = ["/".join(file.parts[-3:]) for file in files]
        features |= {
            "image_path": datasets.Value("string"),
            "domain": datasets.ClassLabel(names=sorted(set(columns["domain"]))[::-1]),
        }
    data = datasets.Dataset.from_dict(columns, datasets.Features(features))
    for split, part in (data.train_test_split(0.3, seed=0) if name == "domain_net" else {"train": data}).items():
        part.to_parquet(f"repository/data/{split}-00000-of-00001.parquet")
    return str(Path("repository").resolve())


@pytest.mark.parametrize("name", ["pacs", "office_home", "domain_net"])
def test_a_hub_copy_equals_a_folder_copy(name, monkeypatch, caplog):
    key = name.replace("_", "")
    benchmark = BENCHMARKS[key]
    folder = write_images(Path("disk", benchmark.folders[0]), benchmark.domains, CLASSES, count=2)
    monkeypatch.setitem(BENCHMARKS, key, dataclasses.replace(benchmark, hub_id=parquet_repository(folder, name)))
    from_hub = summary(load_domain_dataset(name))
    assert from_hub == summary(load_domain_dataset(name, data_dir="disk"))
    assert from_hub[:3] == (list(benchmark.domains), list(CLASSES), 6 * len(benchmark.domains))
    assert f"the papers' has {benchmark.rows} rows" in caplog.text


def test_any_hub_id_goes_through_load_dataset(monkeypatch):
    repository, real = (
        parquet_repository(write_images(Path("disk"), ["a", "b"], CLASSES, 1), "domain_net"),
        datasets.load_dataset,
    )
    monkeypatch.setattr(datasets, "load_dataset", lambda name, *args: real({"owner/data": repository}[name], *args))
    data = load_domain_dataset("owner/data")
    assert len(data) == 6 and read_provenance(data)["hub_id"] == "owner/data"
    assert len(load_domain_dataset("owner/data", split="test")) == 2


def test_each_benchmark_is_found_among_its_siblings():
    copies = {
        "pacs": ("kfold", BENCHMARKS["pacs"].domains),
        "vlcs": ("VLCS", ["CALTECH", "LABELME", "PASCAL", "SUN"]),
        "office_home": ("OfficeHomeDataset_10072016", ["Art", "Clipart", "Product", "Real_World"]),
        "terra_incognita": ("terra_incognita", BENCHMARKS["terraincognita"].domains),
        "domain_net": ("domain_net", BENCHMARKS["domainnet"].domains),
    }
    for folder, domains in copies.values():
        write_images(Path("disk", folder), domains, CLASSES, 1)
    for name, (folder, domains) in copies.items():
        for data_dir in ("disk", f"disk/{folder}"):
            data = load_domain_dataset(name, data_dir=data_dir)
            assert (data.features["domain"].names, len(data)) == (
                list(BENCHMARKS[name.replace("_", "")].domains),
                3 * len(domains),
            )


@pytest.mark.parametrize(("name", "suffix"), [("pacs", "_kfold"), ("domain_net", "")])
def test_list_files_say_which_images_belong_but_not_their_class(name, suffix):
    domains = BENCHMARKS[name.replace("_", "")].domains
    write_images(Path("disk"), domains, ["ice cream", "train"], 3)
    for domain in domains:
        lines = [f"{domain}/train/0.png 1", f"{domain}/ice cream/0.png 2"]
        Path(f"disk/{domain}_train{suffix}.txt").write_text("\n".join(lines))
        Path(f"disk/{domain}_test{suffix}.txt").write_text("\r\n".join([*lines, f"{domain}/train/1.png 1", ""]))
    data = load_domain_dataset(name, data_dir="disk")
    assert data["label"][:] == [0, 1, 1] * len(domains) and data.features["label"].names == ["ice cream", "train"]
    assert len(read_provenance(data)["excluded"]) == 3 * len(domains)


def test_without_a_download_the_error_says_what_to_fetch():
    with pytest.raises(ValueError, match=r"download\.py.*DIR/VLCS/Caltech101"):
        load_domain_dataset("vlcs")
    with pytest.raises(ValueError, match="holds no copy of terra_incognita"):
        load_domain_dataset("terra_incognita", data_dir=".")
