"""DETR's boxes, served from images of any size and from pixels of one. This prints "equal"."""

import matplotlib.cbook
import torch
from PIL import Image
from transformers import AutoImageProcessor, AutoModelForObjectDetection

from shm_ring import serve

NAME = "facebook/detr-resnet-50"
processor = AutoImageProcessor.from_pretrained(NAME, do_resize=False)
model = AutoModelForObjectDetection.from_pretrained(NAME).requires_grad_(False)


def pixels_of(image):
    return processor(image, return_tensors="pt").pixel_values[0]


def boxes(pixels):
    return processor.post_process_object_detection(model(pixels))


def boxes_in_images(images):
    """Padding would move the boxes, so images of different sizes run apart."""
    return [boxes(pixels_of(image)[None])[0] for image in images]


def assert_equal_to_the_model_alone(server, requests, images):
    pendings = list(map(server.client().submit, requests))
    for image, pending in zip(images, pendings, strict=True):
        reply = pending.result()
        torch.testing.assert_close(reply, boxes(pixels_of(image)[None])[0], atol=1e-3, rtol=0)
        assert "person" in [model.config.id2label[label] for label in reply["labels"].tolist()]
    assert server.stats()["mean_batch"] > 1


photo = Image.open(matplotlib.cbook.get_sample_data("grace_hopper.jpg"))
batches = {"device": "cpu", "max_batch": 4, "max_wait": 0.5}

images = [photo.resize(size) for size in [(256, 300), (400, 380), (200, 320)]]
with serve(boxes_in_images, example=object, **batches) as server:
    assert_equal_to_the_model_alone(server, images, images)

images = [images[0], images[0].transpose(Image.FLIP_LEFT_RIGHT), images[0].rotate(10)]
pixels = list(map(pixels_of, images))
with serve(boxes, example=pixels[0], returns=object, **batches) as server:
    assert server.stats()["batching"] == {"": "any"}
    assert_equal_to_the_model_alone(server, pixels, images)
print("equal")
