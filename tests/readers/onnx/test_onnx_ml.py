"""The ops of ai.onnx.ml, and what a refusal offers for the others."""

import numpy as np
import pytest
from onnx_models import assert_matches_on, normal, one_node, parse

import tensorkiln

X = np.concatenate([normal(5, 3), np.zeros((1, 3), np.float32)])
WHOLE = np.array([[1, 0, 7], [-2, 7, 3]])
HOLES = np.where(X > 0.3, np.float32(np.nan), X)
TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"]


def numbers(count):
    return (normal(count) / 8).tolist()


CASES = [
    *(
        ("Scaler", x, {"offset": numbers(n), "scale": numbers(n)})
        for x, n in ((X, 3), (WHOLE, 1), (X.astype(float), 3))
    ),
    *(("Normalizer", x, {"norm": norm}) for norm in ("MAX", "L1", "L2") for x in (X, X[0], WHOLE)),
    ("Binarizer", X, {"threshold": 0.2}),
    ("Imputer", HOLES, {"imputed_value_floats": numbers(3), "replaced_value_float": np.nan}),
    ("Imputer", WHOLE, {"imputed_value_int64s": [5], "replaced_value_int64": 7}),
    *(("FeatureVectorizer", X, {"inputdimensions": [width]}) for width in (2, 5)),
    *(("OneHotEncoder", x, {"cats_int64s": [7, 1, 0]}) for x in (WHOLE, X * 3, HOLES)),
    ("LabelEncoder", WHOLE, {"keys_int64s": [7, 1], "values_floats": [0.5, 2.0], "default_float": 9.0}),
    ("LabelEncoder", HOLES, {"keys_floats": [0.0, np.nan], "values_int64s": [4, 5]}),
    *(
        (
            "LinearRegressor",
            X,
            {"targets": n, "coefficients": numbers(3 * n), "intercepts": [0.5] * n, "post_transform": how},
        )
        for n in (1, 2)
        for how in [*TRANSFORMS, "PROBIT"]
    ),
    *(
        (
            "LinearClassifier",
            X,
            {"outputs": 2, "classlabels_ints": [9, 4, 6][: max(n, 2)], "post_transform": how} | linear,
        )
        for n in (1, 2, 3)
        for linear in [{"coefficients": numbers(3 * n), "intercepts": numbers(n)}]
        for how in TRANSFORMS
    ),
    *(
        (
            "SVMRegressor",
            X,
            {"n_supports": 4, "support_vectors": numbers(12), "coefficients": numbers(4), "rho": [0.1]} | kernel,
        )
        for name in ("LINEAR", "POLY", "RBF", "SIGMOID")
        for kernel in [{"kernel_type": name, "kernel_params": [0.5, -0.2, 3.0], "one_class": name == "SIGMOID"}]
    ),
]


@pytest.mark.parametrize(("op", "x", "attributes"), CASES, ids=[case[0] for case in CASES])
def test_an_op_gives_onnx_runtimes_answer(device, op, x, attributes):
    assert_matches_on(device, one_node(f"ai.onnx.ml.{op}", x, dynamic=[0], **attributes), [x], [x[:1]])


@pytest.mark.parametrize("x", [X, X[0], WHOLE])
def test_array_feature_extractor(device, x):
    assert_matches_on(device, one_node("ai.onnx.ml.ArrayFeatureExtractor", x, [[2, 0], [1, 2]]), [x])


def test_an_unknown_category_is_an_error_where_the_node_says_so(device):
    engine = tensorkiln.build(one_node("ai.onnx.ml.OneHotEncoder", WHOLE, cats_int64s=[7, 1], zeros=0), device=device)
    assert engine.run([np.ones_like(WHOLE)])["y0"].sum() == WHOLE.size
    with pytest.raises(ValueError, match="one of its categories"):
        engine.run([WHOLE])


TREE = parse(
    """g (float[n,3] x) => (float[n,1] y) {
      y = ai.onnx.ml.TreeEnsembleRegressor<n_targets=1, nodes_treeids=[0,0,0], nodes_nodeids=[0,1,2],
        nodes_featureids=[1,0,0], nodes_values=[0.0,0.0,0.0], nodes_modes=["BRANCH_LEQ","LEAF","LEAF"],
        nodes_truenodeids=[1,0,0], nodes_falsenodeids=[2,0,0], target_treeids=[0,0], target_nodeids=[1,2],
        target_ids=[0,0], target_weights=[3.0,4.0]>(x) }"""
)
RUN_TIME_AXES = parse(
    """g (float[n,3] x) => (float[?,?] y) {
      places = ArgMax(x)  least = ReduceMin(places)  axes = Reshape(least, one)  first = Min(axes, one)
      y = ReduceSum(x, first) }""",
    one=[1],
)


@pytest.mark.parametrize("model", [TREE, RUN_TIME_AXES], ids=["op", "form"])
def test_a_refusal_names_the_fallback_where_that_works(model):
    with pytest.raises(ValueError, match='fallback="onnxruntime"'):
        tensorkiln.build(model)
    assert tensorkiln.build(model, device="cpu", fallback="onnxruntime").run([X])["y"].ndim == 2


def test_a_refusal_of_maps_names_the_tensor_before_them():
    model = parse(
        """g (float[n,3] x) => (seq(map(int64,float)) y) {
          p = Softmax(x)  y = ai.onnx.ml.ZipMap<classlabels_int64s=[0,1,2]>(p) }"""
    )
    with pytest.raises(ValueError, match="tensor 'p', so name that in `outputs`") as refusal:
        tensorkiln.build(model)
    assert "fallback" not in str(refusal.value)
    with pytest.raises(ValueError, match=r"gives a seq\(map\(int64,tensor\(float\)\)\), but only numeric tensors"):
        tensorkiln.build(model, fallback="onnxruntime")
    assert tensorkiln.build(model, outputs=["p"]).run([X])["p"].shape == X.shape
