"""What a file declares is used, and where two readings fit, the refusal names the option for each."""

import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import soundfile
from PIL import Image

from hf_dgsam import Predictor, load_domain_dataset
from hf_dgsam.common.options import DataOptions
from hf_dgsam.data.sources import load_data
from hf_dgsam.data.tables.columns import named_values
from hf_dgsam.errors import UsageError
from hf_dgsam.modalities.recordings import decode, seconds_of
from hf_dgsam.tasks import task_of_data
from hf_dgsam.tasks.tagging.scores import entities, marks_entities
from tests.stand_ins import tone

RNG = np.random.default_rng(0)


def write(path, content):
    (path := Path(path)).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def photo(path, size=(40, 30), **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(RNG.integers(256, size=(*size[::-1], 3), dtype=np.uint8)).save(path, **options)


def mask(path, values=(0, 1), size=(40, 30)):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pixels = np.array(values, np.uint8)[np.arange(size[0]) * len(values) // size[0]] * np.ones((size[1], 1), np.uint8)
    Image.fromarray(pixels).save(path)
    return pixels


def coco(path, names, box=(4, 3, 20, 15), size=(40, 30), category="cell", **fields):
    images = [
        {"id": n, "file_name": name, "width": size[0], "height": size[1], **fields} for n, name in enumerate(names)
    ]
    boxes = [{"id": n, "image_id": n, "category_id": 1, "bbox": list(box)} for n in range(len(names))]
    return write(
        path, json.dumps({"images": images, "annotations": boxes, "categories": [{"id": 1, "name": category}]})
    )


def boxes_of(source, **options):
    return [each["bbox"] for each in load_domain_dataset(source, **options)["objects"]]


def tagged(source, **options):
    data = load_domain_dataset(source, **options)
    return list(zip(data["words"], named_values(data, "label", joined=False), strict=True))


# Tags

SENTENCE = (["Where", "is", "Iguazu"], ["O", "O", "B-LOC"])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.iob2", "# newdoc\n# sent_id = 1\n1\tWhere\tO\t-\t-\n2\tis\tO\t-\t-\n3\tIguazu\tB-LOC\t-\tstephen\n"),
        ("a.conll", "0 Where WRB O\n1 is VBZ O\n2 Iguazu NNP B-LOC\n"),
        ("a.conll", "# global.columns = ID FORM TAGS MISC\n1\tWhere\tO\tx\n2\tis\tO\tx\n3\tIguazu\tB-LOC\tx\n"),
        ("a.conll", "Where O _\nis O _\nIguazu B-LOC _\n"),
        ("a.tsv", "Where\tO\nis\tO\nIguazu\tB-LOC\n"),
        ("a.bmes", "Where O\nis O\nIguazu B-LOC\n"),
        ("a.conll", "Where\tO\nis\tO\nIguazu\tB-LOC\n\n\tO\n"),
        ("a.conll", "Where O\nis O\nIguazu B-LOC\n\n O\n"),
        ("a.conll", "-DOCSTART- O\n\n1-2 Where's _\n1 Where O\n2 is O\n3 Iguazu B-LOC\n"),
        ("a.conll", "# id 5f3 domain=en\nWhere _ _ O\nis _ _ O\nIguazu _ _ B-LOC\n"),
        ("a.tsv", "word\ttag\nWhere\tO\nis\tO\nIguazu\tB-LOC\n"),
        ("a.tsv", "tokens\ttags\nWhere is Iguazu\tO O B-LOC\n"),
    ],
)
def test_words_and_their_tags(name, text):
    assert tagged(write(name, text), task="token_classification") == [SENTENCE]


def test_two_columns_of_entities_after_word_numbers_ask():
    path = write("germeval.tsv", "#\thttp://x\n1\tWhere\tO\tO\n2\tis\tO\tB-PER\n3\tIguazu\tB-LOC\tO\n")
    with pytest.raises(UsageError, match=r"label_column to one of \['column_3', 'column_4'\]"):
        tagged(path, task="token_classification")
    assert tagged(path, task="token_classification", label_column="column_3") == [SENTENCE]


def test_a_table_with_a_word_to_a_row_is_not_taken_for_sentences():
    with pytest.raises(UsageError, match="a single word"):
        tagged(write("a.csv", "words,tags\n" + "in,O\nYork,B-LOC\n" * 9), task="token_classification")


@pytest.mark.parametrize("outside", [["O"], []])
def test_bmes_tags_mark_entities(outside):
    tags = ["B-ORG", "M-ORG", "M-ORG", "E-ORG", "S-ORG", *outside]
    assert marks_entities(tags) and entities(tags) == {("ORG", 0, 3), ("ORG", 4, 4)}


@pytest.mark.parametrize("lines", [["this is a good book film"], ["this is good", "a bad film"]])
def test_a_tagger_tags_every_word_of_plain_sentences(lines, cli, models):
    for site in "ab":
        write(f"data/{site}.conll", f"this O\nis O\n{site} O\nbook B-X\n\na O\nfilm B-X\n{site} O\n")
    flags = ["--dataset_name", "data", "--output_dir", "run", "--max_steps", 1, "--validation_fraction", 0]
    cli("train", "--model_name_or_path", models["text"], *flags)
    found = Predictor.from_pretrained("run").predict(write("new.txt", "\n".join(lines) + "\n"))
    assert list(map(len, found.prediction)) == [len(line.split()) for line in lines]
    assert "a: this/O is/O a/O book/B-X" in cli("inspect", "data").out


# Layouts


@pytest.mark.parametrize(
    ("images", "masks"),
    [("img_dir", "ann_dir"), ("img_dir/train", "ann_dir/train"), ("JPEGImages", "SegmentationClassPNG")],
)
def test_the_folders_of_labelling_tools_are_segmentation(images, masks, cli):
    for site, row in np.ndindex(2, 3):
        photo(f"data/s{site}/{images}/{row}.jpg")
        mask(f"data/s{site}/{masks}/{row}.png")
    data = load_domain_dataset("data")
    assert (len(data), data.features["domain"].names) == (6, ["s0", "s1"]) and "mask" in data.column_names
    printed = cli("inspect", "data").out
    assert "has a mask of its own name, so the task is segmentation" in printed and Path("contact_sheet.png").exists()


def test_folders_of_any_name_whose_files_pair_up_as_image_and_mask_are_no_classes():
    for site, row in np.ndindex(2, 3):
        photo(f"data/s{site}/bilder/{row}.png")
        mask(f"data/s{site}/konturen/{row}.png")
    with pytest.raises(UsageError, match=r"task to segmentation.*task to classification"):
        load_domain_dataset("data")
    assert len(load_domain_dataset("data", task="segmentation")) == 6
    assert len(load_domain_dataset("data", task="classification")) == 12


def test_masks_beside_their_images_are_not_trained_on_as_images():
    for site, kind in np.ndindex(2, 2):
        photo(f"data/s{site}/c{kind}/a.png")
        mask(f"data/s{site}/c{kind}/a_mask.png")
    with pytest.raises(UsageError, match="masks beside their images"):
        load_domain_dataset("data")


@pytest.mark.parametrize("tool", ["roboflow", "cvat"])
def test_a_tools_coco_export_under_site_folders_is_detection_with_its_splits(tool):
    for site in ("leeds", "york"):
        write(f"data/{site}/README.roboflow.txt", "Exported.")
        for split in ("train", "valid") if tool == "roboflow" else ("default",):
            folder = f"data/{site}/{split}" if tool == "roboflow" else f"data/{site}/images/{split}"
            photo(f"{folder}/a.jpg")
            path = (
                f"{folder}/_annotations.coco.json"
                if tool == "roboflow"
                else f"data/{site}/annotations/instances_default.json"
            )
            coco(path, ["a.jpg"], **{f"{site}_note": "x"})
    data = load_domain_dataset("data")
    assert data.features["domain"].names == ["leeds", "york"] and data[0]["objects"]["bbox"] == [[4, 3, 20, 15]]
    assert tool == "cvat" or list(data["split"]) == ["train", "valid"] * 2


def yolo_site(folder, line="0 0.35 0.35 0.5 0.5"):
    for row in range(2):
        photo(f"{folder}/images/{row}.jpg")
        write(f"{folder}/labels/{row}.txt", line)


def test_a_site_with_a_level_of_splits_is_read():
    for folder in ("data/a", "data/b", "data/c/train"):
        yolo_site(folder)
    assert boxes_of("data") == [[[4, 3, 20, 15]]] * 6


@pytest.mark.parametrize("other", ["coco beside", "other folder", "flat", "among coco"])
def test_a_site_whose_boxes_are_given_otherwise_is_named(other):
    for site in "ab":
        if other == "among coco":
            photo(f"data/{site}/0.jpg")
            coco(f"data/{site}/boxes.json", ["0.jpg"])
        else:
            yolo_site(f"data/{site}")
    for row in range(2):
        photo(f"data/odd/{row}.jpg" if other == "flat" else f"data/odd/images/{row}.jpg")
        write(f"data/odd/boxes/{row}.txt", "0 0.35 0.35 0.5 0.5")
    if other == "coco beside":
        coco("data/odd/boxes.json", ["0.jpg", "1.jpg"])
    with pytest.raises(UsageError, match="odd"):
        load_domain_dataset("data")


# Boxes


def test_boxes_of_a_declared_size_are_scaled_and_another_shape_is_refused():
    photo("a.jpg")
    assert boxes_of(coco("c.json", ["a.jpg"], (8, 6, 40, 30), (80, 60))) == [[[4, 3, 20, 15]]]
    with pytest.raises(UsageError, match=r"declares 80 × 80 pixels for a\.jpg, which has 40 × 30"):
        boxes_of(coco("c.json", ["a.jpg"], size=(80, 80)))
    photo("voc/JPEGImages/a.jpg")
    corners = "<xmin>9</xmin><ymin>7</ymin><xmax>48</xmax><ymax>36</ymax>"
    size = "<size><width>80</width><height>60</height></size>"
    write("voc/Annotations/a.xml", f"<a>{size}<object><name>x</name><bndbox>{corners}</bndbox></object></a>")
    assert boxes_of("voc") == [[[4, 3, 20, 15]]]


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_boxes_on_the_stored_pixels_follow_an_exif_turn(orientation):
    pixels, exif = np.zeros((30, 40, 3), np.uint8), Image.Exif()
    pixels[3:18, 4:24], exif[0x0112] = 255, orientation
    Image.fromarray(pixels).save("a.png", exif=exif)
    (row,) = load_domain_dataset(coco("c.json", ["a.png"]))
    left, top, right, bottom = row["image"].getbbox()
    assert row["objects"]["bbox"] == [[left, top, right - left, bottom - top]]


def test_a_box_that_cvat_has_turned_is_enclosed():
    photo("a.jpg")
    content = json.loads(coco("c.json", ["a.jpg"], (10, 10, 20, 10)).read_text())
    content["annotations"][0]["attributes"] = {"rotation": 90.0}
    assert boxes_of(write("c.json", json.dumps(content))) == [[[15, 5, 10, 20]]]


@pytest.mark.parametrize("points", ["0.2 0.2 0.3 0.9", "0.2 0.2 2 0.3 0.9 1"])
def test_yolo_rows_with_keypoints_give_their_boxes(points):
    yolo_site("data/a", f"0 0.35 0.35 0.5 0.5 {points}")
    write("data/data.yaml", f"names: [person]\nkpt_shape: [2, {len(points.split()) // 2}]")
    assert boxes_of("data") == [[[4, 3, 20, 15]]] * 2


def table_of_boxes(*boxes):
    for row in range(len(boxes)):
        photo(f"{row}.jpg")
    cells = [json.dumps({"bbox": own, "category": ["x"] * len(own)}) for own in boxes]
    return pd.DataFrame({"image": [f"{n}.jpg" for n in range(len(cells))], "objects": cells})


@pytest.mark.parametrize("boxes", [([[4, 3, 20, 15]], [[0.1, 0.1, 0.5, 0.5]]), ([[0.0, 0.1, 1.001, 0.5]],)])
def test_fractions_anywhere_are_refused(boxes):
    with pytest.raises(UsageError, match="fractions of the image"):
        boxes_of(table_of_boxes(*boxes), task="detection")


def test_one_flat_box_is_dropped_and_counted(caplog):
    assert boxes_of(table_of_boxes([[4, 3, 20, 15], [5, 5, 3, 0]]), task="detection") == [[[4, 3, 20, 15]]]
    assert "1 such box(es) are dropped" in caplog.text


def test_a_class_with_no_name_is_refused():
    photo("a.jpg")
    yolo_site("data/a")
    write("data/data.yaml", "names: [null]")
    for source in (coco("c.json", ["a.jpg"], category=None), "data"):
        with pytest.raises(UsageError, match="a class has no name"):
            load_domain_dataset(source)


def test_a_huge_json_in_a_folder_is_refused_at_once():
    photo("data/a/images/a.jpg")
    with write("data/a/boxes.json", "").open("wb") as file:
        file.truncate(5 * 2**30)  # a hole, which takes no room
    with pytest.raises(UsageError, match="above the limit of 4 GiB"):
        load_domain_dataset("data")


# Sound


def test_a_manifest_gives_each_rows_part():
    soundfile.write("long.wav", whole := np.concatenate([tone(300, 1), tone(900, 1)]), 16_000, "FLOAT")
    rows = [
        {"audio_filepath": "long.wav", "offset": start, "duration": 0.5, "label": f"c{start}"} for start in (0, 1.25)
    ]
    data = load_domain_dataset(write("m.jsonl", "\n".join(map(json.dumps, rows))))
    heard = [soundfile.read(each)[0] for each in data["audio"]]
    assert heard == [pytest.approx(whole[:8000]), pytest.approx(whole[20_000:28_000])]
    with pytest.raises(UsageError, match="outside a recording of 2 s"):
        load_domain_dataset(write("m.jsonl", json.dumps(rows[0] | {"offset": 1250})))


def test_start_and_end_beside_files_that_are_cut_already_are_harmless():
    for name in "ab":
        soundfile.write(f"{name}.wav", tone(300), 16_000)
    data = load_domain_dataset(write("t.csv", "file,start,end,label\na.wav,62.5,66.5,x\nb.wav,0,4,y"))
    assert list(map(seconds_of, data["audio"])) == pytest.approx([0.4, 0.4])


def test_recordings_beside_a_text_ask():
    soundfile.write("a.wav", tone(300), 16_000)
    path = write("m.jsonl", json.dumps({"audio_filepath": "a.wav", "text": "hello", "label": "x"}))
    with pytest.raises(UsageError, match="Set audio_column to audio_filepath, or text_column to text"):
        load_domain_dataset(path)
    assert "audio" in load_domain_dataset(path, audio_column="audio_filepath").column_names


def encoded(kind, samples):
    soundfile.write(content := io.BytesIO(), samples, 16_000, format=kind)
    return content.getvalue()


@pytest.mark.parametrize("kind", ["no Xing", "joined", "FLAC of no length"])
def test_all_of_a_recording_is_heard_whatever_its_header_says(kind):
    samples = np.concatenate([RNG.uniform(-0.5, 0.5, 16_000), np.zeros(48_000)])
    content = bytearray(encoded("FLAC" if "FLAC" in kind else "MP3", samples[: 32_000 if kind == "joined" else None]))
    if kind == "no Xing":
        content = content.replace(b"Xing", bytes(4))
    elif kind == "joined":
        content += b"ID3\x04\0\0\0\0\0\x10" + bytes(16) + content
    else:
        content[22:26] = bytes(4)
    heard, rate = decode(bytes(content))
    assert [len(heard) / rate, seconds_of({"bytes": bytes(content)})] == pytest.approx([4, 4], abs=0.3)


@pytest.mark.parametrize("kind", ["WAV", "AIFF", "FLAC"])
def test_a_recording_that_is_cut_short_is_named(kind):
    content = encoded(kind, RNG.uniform(-0.5, 0.5, 32_000))
    write(f"data/a/x/cut.{kind.lower()}", content[: len(content) // 2])
    with pytest.raises(UsageError, match=r"cut\.\w+ \(it is (cut short|damaged)"):
        load_domain_dataset("data")


def test_a_playlist_that_poses_as_a_recording_opens_no_other_file():
    soundfile.write("other.wav", tone(300), 16_000)
    with pytest.raises(OSError, match="damaged"):
        decode(b"ffconcat version 1.0\nfile other.wav\n")


# What labelling tools leave beside the images


@pytest.mark.parametrize(
    ("name", "content", "cure"),
    [
        ("0.json", '{"shapes": [{"label": "cell"}]}', "from labelme"),
        ("0.xml", "<annotation><object><bndbox></bndbox></object></annotation>", "task to detection"),
        ("0.txt", "0 0.5 0.5 0.2 0.2\n", "task to detection"),
        ("annotations.xml", '<annotations><image><box label="cell"/></image></annotations>', "from CVAT"),
    ],
)
def test_sites_whose_images_have_labels_beside_them_are_not_taken_for_classes(name, content, cure):
    for site in ("north", "south"):
        photo(f"data/{site}/0.png")
        write(f"data/{site}/0.txt", "taken on Monday")
    assert len(load_domain_dataset("data")) == 2
    write(f"data/north/{name}", content)
    with pytest.raises(UsageError, match=cure):
        load_domain_dataset("data")
    assert named_values(load_domain_dataset("data", task="classification"), "label") == ["north", "south"]


@pytest.mark.parametrize(
    ("name", "legend"), [("class_names.txt", "_background_\n{}\n"), ("labelmap.txt", "# label\n{}:1,1,1::\n")]
)
def test_sites_that_give_one_mask_value_to_different_classes_are_refused(name, legend):
    for site in ("north", "south"):
        photo(f"data/{site}/JPEGImages/0.png")
        mask(f"data/{site}/SegmentationClass/0.png")
        write(f"data/{site}/{name}", legend.format("cell"))
    assert len(load_domain_dataset("data")) == 2
    write(f"data/south/{name}", legend.format("debris"))
    with pytest.raises(UsageError, match="different classes, 'cell' and 'debris'"):
        load_domain_dataset("data")


def test_label_studios_own_format_is_named():
    write("export.json", json.dumps([{"id": 1, "annotations": [], "data": {"image": "a.png"}, "project": 1}]))
    with pytest.raises(UsageError, match="Label Studio's own format"):
        load_domain_dataset("export.json")


# Further shapes of the same files


def test_a_stray_tag_among_entities_is_named():
    with pytest.raises(UsageError, match="row 301: this sentence has the tag '0'"):
        tagged(write("a.conll", "in O\nYork B-LOC\n\n" * 100 + "in 0\n"))


def test_sites_of_sentences_keep_their_names_beside_raw_text_and_declared_columns():
    word = "1\tYork\tYork\tPROPN\t_\t_\t0\troot\t_\t_\n"
    write("data/source/train.conllu", "# global.columns = ID FORM LEMMA UPOS XPOS FEATS HEAD DEPREL DEPS MISC\n" + word)
    write("data/target/train.conllu", word.replace("York", "Hull"))
    write("data/target/train.txt", "Hull is a city.")
    assert named_values(load_domain_dataset("data", task="token_classification"), "domain") == ["source", "target"]


def test_a_taggers_table_with_no_labels_keeps_its_header():
    options, path = DataOptions(task="token_classification"), write("a.tsv", "id\ttokens\n1\tin York\n2\tin Hull\n")
    assert load_data(options, "domain", source=path, optional_columns=True)["words"][:] == [
        ["in", "York"],
        ["in", "Hull"],
    ]


@pytest.mark.parametrize(("values", "classes"), [((1, 2), ["0", "1", "2"]), ((128,), ["0", "128", "255"])])
def test_a_small_object_is_no_smoothed_edge(values, classes):
    photo("data/a/images/0.png", (80, 80))
    pixels = mask("data/a/masks/0.png", (0, 255), (80, 80))
    for place, value in enumerate(values):
        pixels[4 * place : 4 * place + 3, :3] = value
    Image.fromarray(pixels).save("data/a/masks/0.png")
    assert task_of_data(data := load_domain_dataset("data")).labels.classes(data) == classes


@pytest.mark.parametrize("folder", ["export/{}", "{}/obj_train_data"])
def test_labels_beside_images_are_noticed_inside_an_export(folder):
    for site in "ab":
        photo(f"data/{folder.format(site)}/0.png")
        write(f"data/{folder.format(site)}/0.txt", "0 0.5 0.5 0.2 0.2\n")
    with pytest.raises(UsageError, match="task to detection"):
        load_domain_dataset("data")


def test_folders_of_batches_beside_a_coco_file_ask():
    for site in "ab":
        for name in (names := ["batch_1/0.png", "batch_2/0.png"]):
            photo(f"data/{site}/{name}")
        coco(f"data/{site}/annotations.json", names)
    with pytest.raises(UsageError, match="task to detection"):
        load_domain_dataset("data")
    assert boxes_of("data", task="detection") == [[[4, 3, 20, 15]]] * 4


def test_a_yolo_site_without_the_others_list_of_classes_is_named():
    for site in "ab":
        photo(f"data/{site}/images/0.png")
        write(f"data/{site}/labels/0.txt", "0 0.5 0.5 0.2 0.2\n")
    write("data/a/classes.txt", "cat\n")
    with pytest.raises(UsageError, match=r"b.labels has no list of classes"):
        load_domain_dataset("data")


@pytest.mark.parametrize("folders", [("{}_images", "{}_masks"), ("images{}", "labels{}")])
def test_a_split_in_a_folders_name_is_kept(folders):
    for split in ("train", "test") if folders[0].startswith("{") else ("Tr", "Ts"):
        photo(f"data/a/{folders[0].format(split)}/0.png")
        mask(f"data/a/{folders[1].format(split)}/0.png")
    assert sorted(load_domain_dataset("data")["split"]) == ["test", "train"]


@pytest.mark.parametrize("columns", ["start,end\na.wav,x,0.5,0.75", "start,duration\na.wav,x,0.5,0.25"])
def test_the_one_event_of_a_long_recording_is_cut_out(columns):
    soundfile.write("a.wav", whole := tone(300, 2), 16_000, "FLOAT")
    (part,) = load_domain_dataset(write("t.csv", f"file,label,{columns}"))["audio"]
    assert soundfile.read(part)[0] == pytest.approx(whole[8000:12_000])


def test_a_full_stop_or_full_width_letters_make_no_further_class():
    labels = ["pos", "pos", "pos.", "\uff50\uff4f\uff53", "neg", ".", "..."]
    data = load_domain_dataset(pd.DataFrame({"text": list("abcdefg"), "label": labels}))
    assert named_values(data, "label") == ["pos"] * 4 + labels[4:]
