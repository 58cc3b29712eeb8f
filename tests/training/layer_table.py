"""Keras's built-in layers, each with the arguments and the input shapes of a small use."""

import dataclasses

import keras
from keras import layers

SEQUENCE, IMAGE, VOLUME = (6, 4), (8, 8, 3), (4, 4, 4, 2)
BY_RANK = {1: SEQUENCE, 2: IMAGE, 3: VOLUME}


@dataclasses.dataclass(frozen=True)
class Use:
    name: str
    build: object
    shapes: tuple
    listed: bool = False  # Whether the inputs are passed as one list.


USES = []


def use(name, *arguments, shapes=(SEQUENCE,), build=None, **traits):
    if hasattr(layers, name):
        USES.append(
            Use(name, build or (lambda: getattr(layers, name)(*arguments)), shapes, **traits)
        )


def on_tokens(layer):
    tokens = keras.ops.convert_to_tensor([[1, 2, 1, 0, 3, 1]])
    return lambda x: x * layer(keras.ops.cast(x[..., 0] > 9, "int32") + tokens)


def built(layer):
    layer.build((None, *SEQUENCE))
    return layer


def tied(layer):
    return lambda x: layer(on_tokens(layer)(x), reverse=True)


# These take no floating input and have no weight to train, or are bases and bridges.
WITHOUT_A_GRADIENT = {
    *("CategoryEncoding", "Discretization", "HashedCrossing", "Hashing", "IntegerLookup"),
    *("MaxNumBoundingBoxes", "StringLookup", "TextVectorization", "InputLayer", "Layer", "Wrapper"),
    *("FlaxLayer", "JaxLayer", "TFSMLayer", "TorchModuleWrapper"),
}
WARPS = {
    *("AugMix", "RandAugment", "RandomPerspective", "RandomRotation", "RandomShear"),
    *("RandomTranslation", "RandomZoom"),
}
# Keras turns XLA off for these, or XLA can't compile the stock step.
WITHOUT_XLA = WARPS | {"CutMix", "MixUp", "RandomCrop", "RandomElasticTransform", "Resizing"}
# Under these policies the layer raises on stock Keras, so a model has to keep it in float32.
FLOAT32_ONLY = {
    **dict.fromkeys(
        ("ActivityRegularization", "CutMix", "Normalization"), ("mixed_float16", "mixed_bfloat16")
    ),
    **dict.fromkeys(
        ("RandomElasticTransform", "RandomErasing", "RandomGaussianBlur"), ("mixed_float16",)
    ),
    **dict.fromkeys(WARPS | {"STFTSpectrogram"}, ("mixed_bfloat16",)),
}

for name in (
    *("ELU", "LeakyReLU", "PReLU", "ReLU", "Softmax", "Identity", "Masking", "Flatten"),
    *("BatchNormalization", "LayerNormalization", "RMSNormalization", "UnitNormalization"),
):
    use(name)
use("Activation", "gelu")
use("ActivityRegularization", 0.1, 0.1)
use("GroupNormalization", 2)
use("SpectralNormalization", build=lambda: layers.SpectralNormalization(layers.Dense(3)))
use("Normalization", build=lambda: built(layers.Normalization(-1, 0.5, 2.0)))
use("Rescaling", 0.5, 1.0)
use("Dense", 3, "silu")
use("TernaryDense", 3)
use("EinsumDense", "abc,cde->abde", (6, 2, 3), "tanh", "de")
use("Embedding", build=lambda: on_tokens(layers.Embedding(5, 4)))
use("ReversibleEmbedding", build=lambda: tied(layers.ReversibleEmbedding(5, 4)))
use("Lambda", keras.ops.square)
use("Permute", (2, 1))
use("Reshape", (4, 6))
use("RepeatVector", 3, shapes=((4,),))
for name in ("AlphaDropout", "Dropout", "GaussianDropout", "GaussianNoise"):
    use(name, 0.25)

PAIR = (SEQUENCE, SEQUENCE)
for name in (
    *("Add", "Average", "Concatenate", "Maximum", "Minimum", "Multiply", "Subtract"),
    *("AdditiveAttention", "Attention"),
):
    use(name, shapes=PAIR, listed=True)
use("Dot", 2, True, shapes=PAIR, listed=True)
use("MultiHeadAttention", 2, 4, shapes=PAIR)
use("GroupQueryAttention", 4, 4, 2, 0.25, shapes=PAIR)

for rank, shape in BY_RANK.items():
    one = {"shapes": (shape,)}
    use(f"Conv{rank}D", 4, 2, **one)
    use(f"Conv{rank}DTranspose", 2, 2, 2, **one)
    use(f"DepthwiseConv{rank}D", 2, **one)
    use(f"SeparableConv{rank}D", 4, 2, **one)
    use(f"ConvLSTM{rank}D", 2, 2, shapes=((2, *shape),))
    use(f"SpatialDropout{rank}D", 0.25, **one)
    for name in ("Cropping", "ZeroPadding"):
        use(f"{name}{rank}D", 1, **one)
    for name in ("AveragePooling", "MaxPooling", "AdaptiveAveragePooling", "AdaptiveMaxPooling"):
        use(f"{name}{rank}D", 2, **one)
    for name in ("GlobalAveragePooling", "GlobalMaxPooling", "UpSampling"):
        use(f"{name}{rank}D", **one)

for name in ("GRU", "LSTM", "SimpleRNN"):
    use(
        name,
        build=lambda name=name: getattr(layers, name)(
            3, **{} if name == "SimpleRNN" else {"use_cudnn": False}
        ),
    )
    use(
        f"{name}Cell",
        build=lambda name=name: layers.RNN(getattr(layers, f"{name}Cell")(3), unroll=True),
        shapes=((2, 4),),
    )
use("RNN", build=lambda: layers.RNN(layers.SimpleRNNCell(3), return_sequences=True))
use("StackedRNNCells", build=lambda: layers.RNN([layers.SimpleRNNCell(3), layers.GRUCell(2)]))
use("Bidirectional", build=lambda: layers.Bidirectional(layers.SimpleRNN(3)))
use("TimeDistributed", build=lambda: layers.TimeDistributed(layers.Dense(3)))

PICTURE = {"shapes": (IMAGE,)}
for name in (
    *("AutoContrast", "ContrastLimitedAdaptiveHistogramEqualization", "CutMix"),
    *("MixUp", "Mosaic", "RandomElasticTransform", "RandomErasing"),
    *("RandomFlip", "RandomGaussianBlur", "RandomGrayscale", "RandomInvert", "RandomPerspective"),
    "Solarization",
):
    use(name, **PICTURE)
for name in (
    *("RandomBrightness", "RandomColorDegeneration", "RandomContrast", "RandomHue"),
    *("RandomRotation", "RandomSaturation", "RandomSharpness", "RandomShear", "RandomZoom"),
):
    use(name, 0.25, **PICTURE)
for name in ("CenterCrop", "RandomCrop", "Resizing"):
    use(name, 6, 6, **PICTURE)
use("RandomColorJitter", (0, 255), 0.25, 0.25, **PICTURE)
use("Equalization", (0, 255), 4, **PICTURE)
use("AugMix", (0, 255), 1, 1, 0.3, 1.0, False, **PICTURE)
use("RandAugment", (0, 255), 1, **PICTURE)
use("RandomPosterization", 4, **PICTURE)
use("RandomTranslation", 0.25, 0.25, **PICTURE)
use(
    "Pipeline",
    build=lambda: layers.Pipeline([layers.Rescaling(2.0), layers.RandomFlip()]),
    **PICTURE,
)
use("MelSpectrogram", 16, 8, None, "hann", 16000, 4, shapes=((48,),))
use("STFTSpectrogram", "magnitude", 8, 4, shapes=((24, 1),))
