"""Cutting a stored graph down to what will run, and checking that none of that has an effect.

The allowed ops are listed by hand, since TensorFlow's `is_stateful` is no guide: `ReadFile`,
`PyFuncStateless` and `Abort` all lack it.
"""

import os
import secrets
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tensorflow.core.framework import graph_pb2

_CONTROL = """
    Assert Case CheckNumerics CheckNumericsV2 Const DeviceIndex EnsureShape FakeParam Identity
    IdentityN If NoOp OptionalFromValue OptionalGetValue OptionalHasValue OptionalNone
    PartitionedCall Placeholder PlaceholderWithDefault PreventGradient Snapshot
    StatefulPartitionedCall StatelessCase StatelessIf StatelessWhile StopGradient ToBool While
"""
_ARITHMETIC = """
    Abs AccumulateNV2 Acos Acosh Add AddN AddV2 Angle ApproximateEqual Asin Asinh Atan Atan2 Atanh
    BesselI0 BesselI0e BesselI1 BesselI1e BesselJ0 BesselJ1 BesselK0 BesselK0e BesselK1 BesselK1e
    BesselY0 BesselY1 Betainc Bitcast BitwiseAnd BitwiseOr BitwiseXor Bucketize Cast Ceil
    ClipByValue Complex ComplexAbs Conj Cos Cosh Dawsn Digamma Div DivNoNan Equal Erf Erfc Erfinv
    Exp Expint Expm1 Floor FloorDiv FloorMod FresnelCos FresnelSin Greater GreaterEqual Igamma
    Igammac Imag Inv Invert IsFinite IsInf IsNan LeftShift Less LessEqual Lgamma Log Log1p
    LogicalAnd LogicalNot LogicalOr Maximum Minimum Mod Mul MulNoNan Ndtri Neg NextAfter NotEqual
    Polygamma PopulationCount Pow Real RealDiv Reciprocal RightShift Rint Round Rsqrt Select
    SelectV2 Sign Sin Sinh Spence Sqrt Square SquaredDifference Sub Tan TruncateDiv TruncateMod
    Xdivy Xlog1py Xlogy Zeta
"""
_REDUCTIONS = """
    All Any ApproxTopK ArgMax ArgMin Bincount Cumprod Cumsum CumulativeLogsumexp DenseBincount
    EuclideanNorm HistogramFixedWidth InTopK InTopKV2 IsotonicRegression L2Loss ListDiff LowerBound
    Max Mean Min NthElement Prod SegmentMax SegmentMaxV2 SegmentMean SegmentMin SegmentMinV2
    SegmentProd SegmentProdV2 SegmentSum SegmentSumV2 Sum TopK TopKV2 Unique UniqueV2
    UniqueWithCounts UniqueWithCountsV2 UnsortedSegmentMax UnsortedSegmentMin UnsortedSegmentProd
    UnsortedSegmentSum UpperBound
"""
_ARRAYS = """
    BatchToSpace BatchToSpaceND BroadcastArgs BroadcastGradientArgs BroadcastTo Concat ConcatOffset
    ConcatV2 ConjugateTranspose DataFormatDimMap DataFormatVecPermute DeepCopy DepthToSpace Diag
    DiagPart DynamicPartition DynamicStitch Empty ExpandDims Fill Gather GatherNd GatherV2
    InvertPermutation LinSpace MirrorPad OneHot OnesLike Pack Pad PadV2 ParallelDynamicStitch Range
    Rank Reshape Reverse ReverseSequence ReverseV2 Roll ScatterNd Shape ShapeN Size Slice
    SpaceToBatch SpaceToBatchND SpaceToDepth Split SplitV Squeeze StridedSlice TensorScatterAdd
    TensorScatterMax TensorScatterMin TensorScatterSub TensorScatterUpdate TensorStridedSliceUpdate
    Tile Transpose Unpack UnravelIndex Where ZerosLike
"""
_LISTS = """
    EmptyTensorList TensorListConcat TensorListConcatLists TensorListConcatV2
    TensorListElementShape TensorListFromTensor TensorListGather TensorListGetItem TensorListLength
    TensorListPopBack TensorListPushBack TensorListPushBackBatch TensorListReserve TensorListResize
    TensorListScatter TensorListScatterIntoExistingList TensorListScatterV2 TensorListSetItem
    TensorListSplit TensorListStack
"""
_LINEAR_ALGEBRA = """
    BandedTriangularSolve BatchMatMul BatchMatMulV2 BatchMatMulV3 Cholesky Cross Eig Einsum
    LogMatrixDeterminant Lu MatMul MatrixBandPart MatrixDeterminant MatrixDiag MatrixDiagPart
    MatrixDiagPartV2 MatrixDiagPartV3 MatrixDiagV2 MatrixDiagV3 MatrixInverse MatrixLogarithm
    MatrixSetDiag MatrixSetDiagV2 MatrixSetDiagV3 MatrixSolve MatrixSolveLs MatrixSquareRoot
    MatrixTriangularSolve Qr SelfAdjointEigV2 Svd TridiagonalMatMul TridiagonalSolve
"""
_NETWORKS = """
    AvgPool AvgPool3D BiasAdd BiasAddV1 BlockLSTM BlockLSTMV2 Conv Conv2D Conv2DBackpropInput
    Conv2DBackpropInputV2 Conv3D Conv3DBackpropInputV2 CudnnRNN CudnnRNNV2 CudnnRNNV3
    DepthwiseConv2dNative Dequantize Dilation2D Elu FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVars
    FakeQuantWithMinMaxVarsPerChannel FractionalAvgPool FractionalMaxPool FusedBatchNorm
    FusedBatchNormV2 FusedBatchNormV3 GRUBlockCell LRN LSTMBlockCell LeakyRelu LogSoftmax MaxPool
    MaxPool3D MaxPoolV2 MaxPoolWithArgmax QuantizeAndDequantizeV2 QuantizeAndDequantizeV3
    QuantizeAndDequantizeV4 QuantizeV2 Relu Relu6 Selu Sigmoid Softmax
    SoftmaxCrossEntropyWithLogits Softplus Softsign SparseSoftmaxCrossEntropyWithLogits Tanh
"""
# For a layer that differentiates inside its own call.
_GRADIENTS = """
    AvgPool3DGrad AvgPoolGrad BiasAddGrad Conv2DBackpropFilter Conv3DBackpropFilterV2
    DepthwiseConv2dNativeBackpropFilter DepthwiseConv2dNativeBackpropInput EluGrad
    FusedBatchNormGradV3 LeakyReluGrad MaxPool3DGrad MaxPoolGrad MirrorPadGrad ReciprocalGrad
    Relu6Grad ReluGrad RsqrtGrad SeluGrad SigmoidGrad SoftplusGrad SoftsignGrad SqrtGrad
    StridedSliceGrad TanhGrad
"""
_IMAGES_AND_SOUND = """
    AdjustContrastv2 AdjustHue AdjustSaturation AudioSpectrogram CombinedNonMaxSuppression
    CropAndResize ExtractGlimpseV2 ExtractImagePatches ExtractVolumePatches FFT FFT2D FFT3D FFTND
    HSVToRGB IFFT IFFT2D IFFT3D IFFTND IRFFT IRFFT2D IRFFT3D IRFFTND ImageProjectiveTransformV2
    ImageProjectiveTransformV3 Mfcc NonMaxSuppressionV3 NonMaxSuppressionV4 NonMaxSuppressionV5
    RFFT RFFT2D RFFT3D RFFTND RGBToHSV ResizeArea ResizeBicubic ResizeBilinear
    ResizeNearestNeighbor ScaleAndTranslate
"""
_SPARSE_AND_RAGGED = """
    DenseToDenseSetOperation DenseToSparseSetOperation EditDistance RaggedBincount RaggedCross
    RaggedFillEmptyRows RaggedGather RaggedRange RaggedTensorFromVariant RaggedTensorToSparse
    RaggedTensorToTensor RaggedTensorToVariant SetSize SparseAdd SparseBincount SparseConcat
    SparseCross SparseCrossHashed SparseCrossV2 SparseDenseCwiseAdd SparseDenseCwiseDiv
    SparseDenseCwiseMul SparseFillEmptyRows SparseMatMul SparseReduceMax SparseReduceMaxSparse
    SparseReduceSum SparseReduceSumSparse SparseReorder SparseReshape SparseSegmentMean
    SparseSegmentMeanWithNumSegments SparseSegmentSqrtN SparseSegmentSqrtNWithNumSegments
    SparseSegmentSum SparseSegmentSumWithNumSegments SparseSlice SparseSoftmax SparseSparseMaximum
    SparseSparseMinimum SparseSplit SparseTensorDenseAdd SparseTensorDenseMatMul SparseToDense
    SparseToSparseSetOperation
"""
_STRINGS = """
    AsString Fingerprint ReduceJoin RegexFullMatch RegexReplace StaticRegexFullMatch
    StaticRegexReplace StringFormat StringJoin StringLength StringLower StringNGrams StringSplit
    StringSplitV2 StringStrip StringToHashBucket StringToHashBucketFast StringToHashBucketStrong
    StringToNumber StringUpper Substr UnicodeDecode UnicodeEncode UnsortedSegmentJoin
"""
_RANDOM = """
    Multinomial ParameterizedTruncatedNormal RandomGamma RandomPoissonV2 RandomShuffle
    RandomStandardNormal RandomUniform RandomUniformInt RngReadAndSkip StatelessMultinomial
    StatelessParameterizedTruncatedNormal StatelessRandomBinomial StatelessRandomGammaV2
    StatelessRandomGammaV3 StatelessRandomGetAlg StatelessRandomGetKeyCounter
    StatelessRandomGetKeyCounterAlg StatelessRandomNormal StatelessRandomNormalV2
    StatelessRandomPoisson StatelessRandomUniform StatelessRandomUniformFullInt
    StatelessRandomUniformFullIntV2 StatelessRandomUniformInt StatelessRandomUniformIntV2
    StatelessRandomUniformV2 StatelessShuffle StatelessTruncatedNormal StatelessTruncatedNormalV2
    TruncatedNormal
"""
_VARIABLES_AND_TABLES = """
    AnonymousHashTable AnonymousMutableDenseHashTable AnonymousMutableHashTable
    AnonymousMutableHashTableOfTensors AssignAddVariableOp AssignSubVariableOp AssignVariableOp
    DisableCopyOnRead HashTableV2 InitializeTableV2 LookupTableExportV2 LookupTableFindV2
    LookupTableImportV2 LookupTableInsertV2 LookupTableRemoveV2 LookupTableSizeV2
    MutableDenseHashTableV2 MutableHashTableOfTensorsV2 MutableHashTableV2 ReadVariableOp
    ResourceGather ResourceGatherNd VarHandleOp VarIsInitializedOp VariableShape
"""
# These read a file. Each has the index of the input that names it, and its folder in an export.
READERS = {"RestoreV2": (0, "variables"), "InitializeTableFromTextFileV2": (1, "assets")}
ALLOWED = frozenset(READERS).union(
    *map(str.split, (_CONTROL, _ARITHMETIC, _REDUCTIONS, _ARRAYS, _LISTS, _LINEAR_ALGEBRA)),
    *map(str.split, (_NETWORKS, _GRADIENTS, _IMAGES_AND_SOUND, _SPARSE_AND_RAGGED, _STRINGS)),
    *map(str.split, (_RANDOM, _VARIABLES_AND_TABLES)),
)


def all_nodes(graph: Any) -> Iterator[Any]:
    yield from graph.node
    for function in graph.library.function:
        yield from function.node_def


def _called(attributes: Any) -> Iterator[str]:
    for value in attributes.values():
        for function in [value.func] if value.HasField("func") else value.list.func:
            yield function.name
            yield from _called(function.attr)


def needed_for(graph: Any, roots: Iterable[str]) -> Any:
    """A copy with only what the ops or tensors `roots` need. Called functions are kept whole."""
    nodes = {node.name: node for node in graph.node}
    functions = {function.signature.name: function for function in graph.library.function}
    kept = graph_pb2.GraphDef(versions=graph.versions)
    names = list(roots)
    while names:
        if (node := nodes.pop(names.pop().lstrip("^").partition(":")[0], None)) is not None:
            kept.node.append(node)
            names += node.input
            if "_class" in node.attr:  # The nodes that it must share a device with.
                names += [x.decode().removeprefix("loc:@") for x in node.attr["_class"].list.s]
    callers = list(kept.node)
    while callers:
        for name in _called(callers.pop().attr):
            if (function := functions.pop(name, None)) is not None:
                kept.library.function.append(function)
                callers += function.node_def
    return kept


def unknown_ops(graph: Any) -> list[str]:
    """The ops that might have an effect."""
    # TensorFlow can also run an op that is named where a function is expected.
    functions = {function.signature.name for function in graph.library.function}
    named = {name for node in all_nodes(graph) for name in _called(node.attr)} - functions
    return sorted(named | ({node.op for node in all_nodes(graph)} - ALLOWED))


def confine_reads(graph: Any, folder: Path) -> None:
    """Make each op that reads a file look for it in `folder`, whatever path it is given."""
    bodies = [(graph.node, ""), *((f.node_def, ":output:0") for f in graph.library.function)]
    for nodes, output in bodies:
        for reader in [node for node in nodes if node.op in READERS]:
            index, subfolder = READERS[reader.op]
            path = nodes.add(name=f"{reader.name}/confined", op="StaticRegexReplace")
            path.input.append(reader.input[index])
            path.attr["pattern"].s = rb"^(\C*[/\\])?"
            path.attr["rewrite"].s = os.fsencode(f"{folder / subfolder}/".replace("\\", "\\\\"))
            path.attr["replace_global"].b = False
            reader.input[index] = path.name + output


def draw_seeds(graph: Any) -> None:
    """Give `sample` the random seeds that TensorFlow would, but will not under op determinism."""
    for node in all_nodes(graph):
        if node.op == "RandomUniformInt" and not (node.attr["seed"].i or node.attr["seed2"].i):
            node.attr["seed"].i, node.attr["seed2"].i = secrets.randbits(63), secrets.randbits(63)
