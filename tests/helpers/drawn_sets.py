"""One small data set, written in each layout."""

import json

import cv2
import numpy as np
from PIL import Image

WIDTH, HEIGHT = 120, 90
NAMES = ("1", "2", "3", "10")


def create_outline(name):
    angles = np.linspace(0, 2 * np.pi, 24, endpoint=False)
    shift = int(name) * 3
    return np.stack([40 + shift + 25 * np.cos(angles), 45 + (20 + shift / 2) * np.sin(angles)], 1).round()


def create_mask(name):
    return cv2.fillPoly(np.zeros((HEIGHT, WIDTH), np.uint8), [create_outline(name).astype(np.int32)], 1)


def create_photo(name):
    return np.where(create_mask(name)[..., None], (210, 60, 70), (70, 110, 90)).astype(np.uint8)


def save_file(path, content, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, dict):
        content = json.dumps(content, indent=1, ensure_ascii=False)
    if isinstance(content, str):
        path.write_text(content, "utf-8")
    else:
        (Image.fromarray(content) if isinstance(content, np.ndarray) else content).save(path, **options)
    return path


def create_palette_image(indices, colors):
    image = Image.fromarray(indices)
    palette = np.zeros((256, 3), np.uint8)
    for index, color in colors.items():
        palette[index] = color
    image.putpalette(palette.tobytes())
    return image


def create_voc_mask(indices):
    return create_palette_image(indices, {1: (128, 0, 0), 2: (0, 128, 0), 255: (224, 224, 192)})


def write_paired_set(root, photos="images/{}.jpg", masks="masks/{}.png"):
    for name in NAMES:
        save_file(root / photos.format(name), create_photo(name))
        save_file(root / masks.format(name), create_mask(name) * 255)
    return root


def write_biohit_set(root):
    write_paired_set(root, "dataset/{}.bmp", "groundtruth/mask/{}.bmp")
    for name in NAMES:
        save_file(root / f"groundtruth/images/{name}.bmp", create_photo(name) * create_mask(name)[..., None])


def write_voc_set(root):
    root /= "VOCdevkit/VOC2012"
    for name in NAMES:
        save_file(root / f"JPEGImages/{name}.jpg", create_photo(name))
        save_file(root / f"SegmentationClass/{name}.png", create_voc_mask(create_mask(name)))
        save_file(root / f"SegmentationObject/{name}.png", create_voc_mask(create_mask(name) * 2))
        save_file(root / f"SegmentationClassVisualization/{name}.jpg", create_photo(name))
    for part, names in {"train": "1\n2\n", "val": "3\n", "test": "10\n", "trainval": "1\n2\n3\n"}.items():
        save_file(root / f"ImageSets/Segmentation/{part}.txt", names)
    save_file(root / "ImageSets/Main/val.txt", "1\n")


def create_labelme_document(*shapes):
    keys = ("label", "points", "shape_type")
    shapes = [dict(zip(keys, shape, strict=False)) for shape in shapes]
    return {"imagePath": "..\\old\\name.jpg", "imageWidth": WIDTH, "imageHeight": HEIGHT, "shapes": shapes}


def write_labelme_set(root, label="舌体"):
    for name in NAMES:
        save_file(root / f"{name}.jpg", create_photo(name))
        save_file(root / f"{name}.json", create_labelme_document((label, create_outline(name).tolist())))
    return root


def create_coco_document(files, segmentation=lambda name: [create_outline(name).ravel().tolist()]):
    return {
        "categories": [{"id": 1, "name": "tongue"}],
        "images": [
            {"id": int(name), "file_name": file, "width": WIDTH, "height": HEIGHT}
            for name, file in files.items()
        ],
        "annotations": [
            {"image_id": int(name), "category_id": 1, "segmentation": segmentation(name)} for name in files
        ],
    }


def write_coco_set(root):
    for part, names in (("train2017", NAMES[:3]), ("val2017", NAMES[3:])):
        for name in names:
            save_file(root / part / f"{name}.jpg", create_photo(name))
        files = {name: f"D:\\data\\{name}.JPG" for name in names}
        save_file(root / f"annotations/instances_{part}.json", create_coco_document(files))


def format_yolo_line(name, index=0):
    return f"{index} " + " ".join(f"{x:.6f}" for x in (create_outline(name) / (WIDTH, HEIGHT)).ravel()) + "\n"


def write_yolo_set(root):
    for name in NAMES:
        part = "valid" if name == "10" else "train"
        save_file(root / f"images/{part}/{name}.jpg", create_photo(name))
        save_file(root / f"labels/{part}/{name}.txt", format_yolo_line(name, 1) + "0 0.5 0.5 0.1 0.1\n")
    save_file(root / "data.yaml", "train: images/train\nval: images/valid\nnames:\n  0: lip\n  1: tongue\n")
    return root
