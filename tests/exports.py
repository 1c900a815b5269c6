"""Writers of small datasets in the layouts of tools and publishers, with their expected samples."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import cv2
import numpy as np
from helpers import make_noise_image, save_image
from PIL import Image
from pycocotools import mask as coco_mask

HEIGHT, WIDTH = 48, 64
SPLITS = ["train"] * 8 + ["val"] * 2 + ["test"] * 2
TWO_CLASSES = ("polyp", "snare")
EXPORTS = []


def register_export(write_export):
    """Append the dataset writer `write_export` to `EXPORTS`, and return it."""
    EXPORTS.append(write_export)
    return write_export


def get_box(image_index, class_index=1):
    """Return the (left, top, right, bottom) box of `class_index`, with exclusive ends."""
    left, top = 2 + 32 * (class_index - 1) + image_index % 4, 4 + image_index % 7
    return left, top, left + 22, top + 25


def get_corners(image_index, class_index=1):
    left, top, right, bottom = get_box(image_index, class_index)
    return np.array([(left, top), (right, top), (right, bottom), (left, bottom)], float)


def make_labels(image_index, class_count=1):
    pixels = np.zeros((HEIGHT, WIDTH), np.uint8)
    for class_index in range(1, class_count + 1):
        left, top, right, bottom = get_box(image_index, class_index)
        pixels[top:bottom, left:right] = class_index
    return pixels


def encode_run_lengths(flat_mask):
    return np.diff([0, *(np.flatnonzero(np.diff(flat_mask)) + 1), flat_mask.size]).tolist()


@dataclass
class Export:
    """A test dataset builder that stores the reader options and the expected samples."""

    root: Path
    classes: tuple = ("polyp",)
    options: dict = field(default_factory=dict)
    unannotated_count: int = 0
    rows: dict = field(default_factory=dict)

    def write_image(self, path, n, truth=None, **expected):
        """Write noise image `n` to `path`, and record its `truth` and `expected` sample fields.

        If neither is given, the image is expected to be absent from the samples.
        """
        save_image(self.root / path, make_noise_image(n, HEIGHT, WIDTH))
        if truth is not None or expected:
            self.rows[self.root / path] = truth, expected

    def write_mask(self, path, pixels, palette=None):
        image = Image.fromarray(pixels)
        if palette:
            image.putpalette(palette)
        save_image(self.root / path, image)

    def write_pair(self, image, mask, n, **expected):
        self.write_image(image, n, make_labels(n), **expected)
        self.write_mask(mask, make_labels(n) * 255)

    def write_text(self, path, contents):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        text = contents if isinstance(contents, str) else json.dumps(contents)
        (self.root / path).write_bytes(text.encode())


@register_export
def write_nested_splits(data):
    for n, split in enumerate(SPLITS):
        path = f"{split}/p{n // 2}/{n}"
        data.write_pair(
            f"img_dir/{path}.jpg", f"ann_dir/{path}.png", n, split=split, group=f"p{n // 2}"
        )


@register_export
def write_mmseg_with_void(data):
    for n, split in enumerate(SPLITS):
        truth = make_labels(n)
        truth[-2:] = 255
        data.write_image(f"img_dir/{split}/{n}.jpg", n, truth, split=split)
        data.write_mask(f"ann_dir/{split}/{n}.png", truth)


@register_export
def write_split_prefixes(data):
    for n, split in enumerate(SPLITS):
        data.write_pair(
            f"{split}_images/img_{n}.png", f"{split}_masks/mask_{n}.png", n, split=split
        )


@register_export
def write_splits_per_centre(data):
    for n, split in enumerate(SPLITS * 2):
        directory = f"{'AB'[n // 12]}/{split}"
        data.write_pair(
            f"{directory}/imgs/{n}.png", f"{directory}/gt/{n}-seg.png", n, split=split, group=None
        )


@register_export
def write_kvasir_instrument(data):
    for n in range(12):
        paths = (
            f"kvasir-instrument/images/images/c{n}.jpg",
            f"kvasir-instrument/masks/masks/c{n}.png",
        )
        data.write_pair(*paths, n, split="train" if n < 10 else "test", group=None)
    data.write_text("kvasir-instrument/train.txt", "\r\n".join(f"c{n}" for n in range(10)))
    data.write_text("kvasir-instrument/test.txt", "\ufeffimages/c10.jpg masks/c10.png\nc11.jpg\n")
    data.write_text(
        "kvasir-instrument/bboxes.json", {"c0": dict(height=HEIGHT, width=WIDTH, bbox=[])}
    )


@register_export
def write_metadata_table(data):
    lines = ["filename,patient,split"]
    for n, split in enumerate(SPLITS):
        data.write_pair(f"images/{n}.png", f"masks/{n}.png", n, split=split, group=f"p{n // 2}")
        lines.append(f"{n}.png,p{n // 2},{split}")
    data.write_text("cases.csv", "\n".join(lines))


@register_export
def write_clinicdb(data):
    for n in range(12):
        data.write_pair(
            f"CVC-ClinicDB/Original/{n}.tif", f"CVC-ClinicDB/Ground Truth/{n}.tif", n, group=None
        )


@register_export
def write_colondb(data):
    for n in range(12):
        data.write_pair(f"{n}.tiff", f"p{n}.tiff", n, split=None)
        data.write_mask(f"cp{n}.tiff", cv2.Canny(make_labels(n) * 255, 1, 2))


@register_export
def write_neopolyp(data):
    data.classes, data.options = ("neo", "other"), dict(classes="neo=red,other=green")
    for n in range(12):
        data.write_image(f"train/train/{n}.jpeg", n, make_labels(n, 2), split=None, group=None)
        colours = np.uint8([(0, 0, 0), (255, 0, 0), (0, 255, 0)])
        data.write_mask(f"train_gt/train_gt/{n}.jpeg", colours[make_labels(n, 2)])
    data.write_image("test/test/x.jpeg", 99)
    data.unannotated_count = 1


@register_export
def write_polypgen(data):
    for n in range(12):
        centre = f"C{n % 2 + 1}"
        data.write_pair(
            f"data_{centre}/images_{centre}/{n}.jpg",
            f"data_{centre}/masks_{centre}/{n}_mask.jpg",
            n,
            set_name=centre,
        )
    for n in range(12, 18):
        seq = f"seq{n // 2}"
        directory = f"sequenceData/positive/{seq}"
        data.write_pair(
            f"{directory}/images_{seq}/{n}.jpg",
            f"{directory}/masks_{seq}/{n}_mask.jpg",
            n,
            group=seq,
        )
        negative = f"sequenceData/negativeOnly/{seq}_neg/{n}.jpg"
        data.write_image(
            negative, n + 9, make_labels(n, 0), set_name="polyp-free", group=f"{seq}_neg"
        )


@register_export
def write_sun_seg(data):
    directories = ["TrainDataset"] * 8 + ["TestEasyDataset/Seen", "TestHardDataset/Unseen"]
    for n, directory in enumerate(directories):
        path = f"case{n // 2}_{n % 2 + 1}/{n}"
        expected = dict(group=f"case{n // 2}", split="train" if n < 8 else "test")
        name = directory.replace("/", "-")
        data.write_pair(
            f"{directory}/Frame/{path}.jpg",
            f"{directory}/GT/{path}.png",
            n,
            set_name=name,
            **expected,
        )


@register_export
def write_wcebleedgen(data):
    for n in range(6):
        paths = f"bleeding/Images/img- ({n}).png", f"bleeding/Annotations/ann- ({n}).png"
        data.write_pair(*paths, n, finding="bleeding", group=None)
        data.write_image(
            f"non-bleeding/images/img- ({n}).png", n + 6, make_labels(n, 0), finding="non-bleeding"
        )
        data.write_mask(f"non-bleeding/annotation/ann- ({n}).png", make_labels(n, 0))


@register_export
def write_voc(data):
    palette = [0, 0, 0, 128, 0, 0] + [0] * 759 + [224, 224, 192]
    for n, split in enumerate(SPLITS[:10]):
        truth = make_labels(n)
        truth[0] = 255
        data.write_image(f"VOCdevkit/VOC2012/JPEGImages/{n}.jpg", n, truth, split=split)
        data.write_mask(f"VOCdevkit/VOC2012/SegmentationClass/{n}.png", truth, palette)
        data.write_text(f"VOCdevkit/VOC2012/Annotations/{n}.xml", "<annotation/>")
    data.write_image("VOCdevkit/VOC2012/JPEGImages/boxes_only.jpg", 99)
    data.unannotated_count = 1
    for name, numbers in dict(train=range(8), val=(8, 9), trainval=range(10)).items():
        data.write_text(
            f"VOCdevkit/VOC2012/ImageSets/Segmentation/{name}.txt", "\n".join(map(str, numbers))
        )


@register_export
def write_cvat_masks(data):
    data.classes = TWO_CLASSES
    data.write_text(
        "labelmap.txt",
        "# label:color_rgb:parts:actions\nbackground:0,0,0::\nblood:1,2,3::\n"
        "polyp:250,50,83::\nsnare:51,221,255::\n",
    )
    data.write_text("ImageSets/Segmentation/default.txt", "\n".join(map(str, range(12))))
    for n in range(12):
        data.write_image(f"JPEGImages/{n}.jpg", n, make_labels(n, 2), split=None)
        colours = np.uint8([(0, 0, 0), (250, 50, 83), (51, 221, 255)])
        data.write_mask(f"SegmentationClass/{n}.png", colours[make_labels(n, 2)])


@register_export
def write_roboflow_masks(data):
    data.classes = TWO_CLASSES
    for n, split in enumerate(SPLITS):
        directory, name = split.replace("val", "valid"), f"f{n // 2}_jpg.rf.{n:032x}"
        data.write_text(
            f"{directory}/_classes.csv", "Pixel Value, Class\n0, background\n1, snare\n2, polyp"
        )
        data.write_image(
            f"{directory}/{name}.jpg", n, make_labels(n, 2), split=split, group=f"f{n // 2}_jpg"
        )
        data.write_mask(f"{directory}/{name}_mask.png", np.uint8([0, 2, 1])[make_labels(n, 2)])


@register_export
def write_nnunet(data):
    data.classes = TWO_CLASSES
    data.write_text("dataset.json", dict(labels=dict(background=0, polyp=1, snare=2, ignore=3)))
    for n in range(12):
        truth, suffix = make_labels(n, 2), "Tr" if n < 10 else "Ts"
        truth[-3:] = 255
        data.write_image(
            f"images{suffix}/c_{n}_0000.png", n, truth, split="train" if n < 10 else "test"
        )
        data.write_mask(f"labels{suffix}/c_{n}.png", np.minimum(truth, 3))


@register_export
def write_coco(data):
    data.classes, data.unannotated_count = TWO_CLASSES, 1
    data.write_image("train2017/forgotten.jpg", 99)
    data.write_text("annotations/captions_train2017.json", dict(images=[], annotations=[]))
    categories = [dict(id=0, name="all"), dict(id=7, name="snare"), dict(id=3, name="polyp")]
    for split in ("train", "val", "test"):
        images, items = [], []
        for n in (n for n, image_split in enumerate(SPLITS) if image_split == split):
            name, snare = f"{len(images)}.jpg", np.asfortranarray(make_labels(n, 2) == 2)
            data.write_image(
                f"{split}2017/{name}", n, make_labels(n, 2 if n else 0), split=split, group=None
            )
            images.append(dict(id=n, file_name=name, width=WIDTH, height=HEIGHT))
            counts = (
                encode_run_lengths(snare.ravel("F"))
                if n % 2
                else coco_mask.encode(snare)["counts"].decode()
            )
            segmentations = {
                3: [get_corners(n).ravel().tolist()],
                7: dict(size=snare.shape, counts=counts),
            }
            items += [
                dict(image_id=n, category_id=category_id, segmentation=segmentation)
                for category_id, segmentation in segmentations.items()
                if n
            ]
        contents = dict(images=images, annotations=items, categories=categories)
        data.write_text(f"annotations/instances_{split}2017.json", contents)


@register_export
def write_labelme(data):
    data.classes, data.unannotated_count = TWO_CLASSES, 1
    data.write_image("p0/unseen.jpg", 99)
    for n in range(12):
        polygon = get_corners(n) - [(0, 0), (1, 0), (1, 1), (0, 1)]  # LabelMe includes the outline.
        shapes = [
            dict(label="polyp", points=polygon.tolist()),
            dict(
                label="snare", shape_type="rectangle", points=(polygon[[2, 0]] + (32, 0)).tolist()
            ),
            dict(label="_background_", shape_type="rectangle", points=[(12, 14), (15, 17)]),
        ]
        truth = make_labels(n, 2 if n else 0)
        truth[14:18, 12:16] = 0
        data.write_image(f"p{n // 2}/{n % 2}.jpg", n, truth, group=f"p{n // 2}")
        contents = dict(
            shapes=shapes if n else [], imagePath=f"D:\\old\\{n % 2}.jpg", imageData=None
        )
        data.write_text(f"p{n // 2}/{n % 2}.json", contents)


def format_yolo_lines(image_index):
    polygons = (
        (get_corners(image_index, class_index) / (WIDTH, HEIGHT)).ravel() for class_index in (2, 1)
    )
    return "\r\n".join(
        f"{index} {' '.join(map(str, vertices))}" for index, vertices in enumerate(polygons)
    )


@register_export
def write_ultralytics(data):
    data.classes, data.unannotated_count = TWO_CLASSES, 1
    data.write_image("images/a/unseen.jpg", 99)
    data.write_text(
        "polyps.yaml",
        "path: /home/x/polyps\ntrain: images/a\nval: [images/b]\ntest: test.txt\n"
        "names:\n  0: snare\n  1: polyp\n  2: unused\n",
    )
    data.write_text("test.txt", "data/images/c/10.jpg\n./images/c/11.jpg\n")
    for n, split in enumerate(SPLITS):
        directory = dict(train="a", val="b", test="c")[split]
        data.write_image(
            f"images/{directory}/{n}.jpg", n, make_labels(n, 2 if n else 0), split=split, group=None
        )
        data.write_text(f"labels/{directory}/{n}.txt", format_yolo_lines(n) if n else "")


@register_export
def write_yolo_with_class_list(data):
    data.classes, data.options = ("lesion",), dict(classes="lesion=Polyp")
    data.write_text("classes.txt", "snare\npolyp\n")
    for n in range(12):
        data.write_image(f"images/{n}.jpg", n, make_labels(n), split=None)
        data.write_text(f"labels/{n}.txt", format_yolo_lines(n))


@register_export
def write_cvat(data):
    data.classes, images = TWO_CLASSES, []
    for n, split in enumerate(SPLITS):
        subset = dict(train="Train", val="Validation", test="Test")[split]
        data.write_image(f"images/{subset}/{n % 8}.png", n, make_labels(n, 2), split=split)
        points = ";".join(f"{x},{y}" for x, y in get_corners(n))
        left, top, right, bottom = get_box(n, 2)
        rle = ", ".join(
            map(str, encode_run_lengths(make_labels(n, 2)[top:bottom, left - 1 : right].ravel()))
        )
        images.append(
            f'<image name="{n % 8}.png" subset="{subset}" width="{WIDTH}" height="{HEIGHT}">'
            f'<polygon label="polyp" points="{points}" z_order="0"/><mask label="snare" '
            f'rle="{rle}" left="{left - 1}" top="{top}" width="23" height="25"/></image>'
        )
    data.write_text("annotations.xml", f"<annotations>{''.join(images)}</annotations>")


@register_export
def write_label_studio(data):
    data.unannotated_count, tasks = 1, []
    for n in range(13):
        value = dict(
            points=(get_corners(n) * 100 / (WIDTH, HEIGHT)).tolist(), polygonlabels=["polyp"]
        )
        result = dict(id="r", original_width=WIDTH, original_height=HEIGHT, value=value)
        annotation = dict(result=[result] if n else [], was_cancelled=n == 12)
        tasks.append(
            dict(data=dict(image=f"/data/upload/1/0a1b2c3d-f_{n}.jpg"), annotations=[annotation])
        )
        data.write_image(f"frames/f {n}.jpg", n, make_labels(n, int(n > 0)) if n < 12 else None)
    data.write_text("project-1-at-2024-01-01.json", tasks)


@register_export
def write_hyperkvasir(data):
    data.classes = ("cecum", "polyps")
    directories = ["anatomical-landmarks/cecum", "pathological-findings/polyps"]
    for n in range(12):
        path = f"labeled-images/lower-gi-tract/{directories[n % 2]}/{n}.jpg"
        data.write_image(path, n, label=data.classes[n % 2], group=None)


@register_export
def write_kvasir_capsule(data):
    data.classes = ("Erosion", "Ulcer")
    for n in range(16):
        label, video = data.classes[n % 2], f"{n // 2:016x}"
        data.write_image(f"labelled_images/{label}/{video}_{n}.jpg", n, label=label, group=video)
    for label in data.classes:
        data.write_image(f"labelled_images/{label}/{0:016x}_99.jpg", 99)
    data.unannotated_count = 1


@register_export
def write_label_table(data):
    data.classes, data.unannotated_count = ("bleeding", "normal"), 1
    data.write_image("frames/unlabelled.jpg", 99)
    lines = ["Patient ID;File Name;Diagnosis;Subset"]
    for n, split in enumerate(SPLITS):
        label = data.classes[n % 2]
        data.write_image(f"frames/{n}.jpg", n, label=label, group=f"p{n // 2}", split=split)
        lines.append(f"p{n // 2};{n};{label};{split.title()}")
    data.write_text("labels.csv", "\n".join(lines))
