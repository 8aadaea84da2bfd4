"""TensorRT's plugin nodes, against ONNX Runtime's NonMaxSuppression and the plugins' published rules."""

import numpy as np
import pytest
from onnx import helper
from onnx_models import assert_matches_on, one_node, oracle, parse

import tensorkiln

SUPPRESSION = parse(
    """g (float[b,n,4] boxes, float[b,c,n] scores, int64 limit, float overlap, float least) => (int64[?,3] kept) {
      kept = NonMaxSuppression(boxes, scores, limit, overlap, least) }"""
)


def detections(images, anchors, classes, shapes=1, side=100):
    random = np.random.default_rng([images, anchors, classes])
    low = random.uniform(0, side, (images, anchors, shapes, 2))
    boxes = np.concatenate([low, low + random.uniform(0.1, 0.5, low.shape) * side], -1)
    scores = random.permutation(images * anchors * classes).reshape(images, anchors, classes) + 0.5
    return boxes.astype(np.float32), (scores / scores.size).astype(np.float32)


def plugin(op, inputs, domain="TRT", **attributes):
    model = one_node(op, inputs[0], *inputs[1:], outputs=4, dynamic=[0, 1], **attributes)
    model.graph.node[0].domain = domain
    model.graph.initializer.pop(0)
    model.graph.input.append(helper.make_tensor_value_info("w0", 1, ["d0", "d1", *inputs[1].shape[2:]]))
    return model


def best_survivors(boxes, scores, count, overlap, least, background=-1, agnostic=False, top=None):
    """For each image, the anchors and classes of the best `count`. `boxes` are [images, anchors, 1 or classes, 4]."""
    for corners, image in zip(np.broadcast_to(boxes, (*scores.shape, 4)), scores, strict=True):
        labels = [label for label in range(image.shape[1]) if label != background]
        groups = [[(anchor, label) for anchor in np.argsort(-image[:, label])[:top]] for label in labels]
        kept = []
        for pairs in [np.concatenate(groups)] if agnostic else np.array(groups):
            at = tuple(pairs.T)
            feed = {"boxes": corners[at][None], "scores": image[at][None, None], "limit": np.array(count)}
            feed |= {"overlap": np.array(overlap, np.float32), "least": np.array(least, np.float32)}
            kept += list(pairs[oracle(SUPPRESSION).run(None, feed)[0][:, 2]])
        yield np.array(sorted(kept, key=lambda pair: -image[tuple(pair)])[:count], int).reshape(-1, 2).T


def results(survivors, boxes, scores, count, label_type, no_label):
    shape = (len(scores), count)
    numbers, corners = np.zeros((len(scores), 1), np.int32), np.zeros((*shape, 4), np.float32)
    best, labels = np.zeros(shape, np.float32), np.full(shape, no_label, label_type)
    for i, (anchor, label) in enumerate(survivors):
        n = numbers[i] = len(anchor)
        corners[i, :n], best[i, :n], labels[i, :n] = (
            boxes[i, anchor, label % boxes.shape[2]],
            scores[i, anchor, label],
            label,
        )
    return [numbers, corners, best, labels]


@pytest.mark.parametrize("shapes", [1, 3])
@pytest.mark.parametrize(("background", "agnostic", "least"), [(-1, 0, 0.25), (1, 0, 0.88), (0, 1, 0.0), (-1, 0, 2.0)])
def test_efficient_nms(device, shapes, background, agnostic, least):
    def expected(boxes, scores):
        boxes = boxes.reshape(*scores.shape[:2], shapes, 4)
        return results(
            best_survivors(boxes, scores, 40, 0.3, least, background, agnostic), boxes, scores, 40, np.int32, 0
        )

    feeds = [detections(2, 900, 3, shapes), detections(1, 5, 3, shapes)]
    feeds = [(boxes[:, :, 0] if shapes == 1 else boxes, scores) for boxes, scores in feeds]
    settings = {"background_class": background, "class_agnostic": agnostic, "score_threshold": least}
    model = plugin("EfficientNMS_TRT", feeds[0], iou_threshold=0.3, max_output_boxes=40, plugin_version="1", **settings)
    assert len(assert_matches_on(device, model, *feeds, expected=expected).segments) == 1


@pytest.mark.parametrize("coding", [0, 1])
def test_efficient_nms_decodes_anchors_and_logits(device, coding):
    anchors, chances = detections(1, 60, 2)
    offsets = np.random.default_rng(0).normal(0, 0.2, (1, 60, 1, 4)).astype(np.float32)
    if coding:
        centres, sides = (
            offsets[..., :2] * anchors[..., 2:] + anchors[..., :2],
            np.exp(offsets[..., 2:]) * anchors[..., 2:],
        )
        boxes = np.concatenate([centres - sides / 2, centres + sides / 2], -1)
    else:
        offsets[..., 2:] += 2
        boxes = offsets + anchors
    feed = [offsets[:, :, 0], np.log(chances / (1 - chances))]
    settings = {"iou_threshold": 0.4, "score_threshold": 0.5, "max_output_boxes": [50], "score_activation": 1}
    model = plugin("EfficientNMS_TRT", [*feed, anchors[:, :, 0]], domain="", box_coding=coding, **settings)
    wanted = results(best_survivors(boxes, chances, 50, 0.4, 0.5), boxes, chances, 50, np.int32, 0)
    assert_matches_on(device, model, feed, expected=lambda *_: wanted, atol=1e-4)


def test_efficient_nms_counts_a_value_at_a_threshold(device):
    feed = [np.float32([[[0, 0, 2, 2], [0, 0, 2, 1], [5, 5, 6, 6]]]), np.float32([[[1], [0.75], [0.5]]])]
    model = plugin("EfficientNMS_TRT", feed, iou_threshold=0.5, score_threshold=0.5, max_output_boxes=3)
    assert tensorkiln.build(model, device=device).run(feed)["y2"].tolist() == [[1, 0.5, 0]]


@pytest.mark.parametrize("op", ["BatchedNMS_TRT", "BatchedNMSDynamic_TRT"])
@pytest.mark.parametrize(("shapes", "normalized", "top"), [(1, 1, 30), (3, 0, 1000), (1, 0, 25)])
def test_batched_nms(device, op, shapes, normalized, top):
    def expected(boxes, scores):
        measured = boxes if normalized else boxes + np.float32([0, 0, 1, 1])
        survivors = best_survivors(measured, scores, 25, 0.2, 0.1, background=0, top=top)
        numbers, *others = results(survivors, boxes.clip(0, 1) if normalized else boxes, scores, 25, np.float32, -1)
        return [numbers if "Dynamic" in op else numbers[:, 0], *others]

    feeds = [detections(images, anchors, 3, shapes, 1 if normalized else 20) for images, anchors in ((2, 700), (1, 4))]
    settings = {"shareLocation": shapes == 1, "backgroundLabelId": 0, "numClasses": 3, "topK": top, "keepTopK": 25}
    settings |= {"scoreThreshold": 0.1, "iouThreshold": 0.2, "isNormalized": normalized, "clipBoxes": normalized}
    assert_matches_on(device, plugin(op, feeds[0], **settings), *feeds, expected=expected)


@pytest.mark.parametrize(("limit", "least"), [(10, 0.0), (5000, 0.3), (100, 0.99)])
def test_onnxs_own_suppression_of_many_boxes(device, limit, least):
    boxes, scores = detections(2, 3000, 3)
    feed = [boxes[:, :, 0], scores.transpose(0, 2, 1), limit, np.float32(0.5), np.float32(least)]
    assert_matches_on(device, SUPPRESSION, feed)
