<?xml version="1.0"?>
<net name="Model0" version="11">
	<layers>
		<layer id="0" name="Parameter_3" type="Parameter" version="opset1">
			<data shape="?,?,16" element_type="f32" />
			<output>
				<port id="0" precision="FP32" names="x">
					<dim>-1</dim>
					<dim>-1</dim>
					<dim>16</dim>
				</port>
			</output>
		</layer>
		<layer id="1" name="Parameter_4" type="Parameter" version="opset1">
			<data shape="?,1,?" element_type="boolean" />
			<output>
				<port id="0" precision="BOOL" names="mask">
					<dim>-1</dim>
					<dim>1</dim>
					<dim>-1</dim>
				</port>
			</output>
		</layer>
		<layer id="2" name="Parameter_5" type="Parameter" version="opset1">
			<data shape="?,?" element_type="i64" />
			<output>
				<port id="0" precision="I64" names="ids">
					<dim>-1</dim>
					<dim>-1</dim>
				</port>
			</output>
		</layer>
		<layer id="3" name="Constant_7/packed0" type="Const" version="opset1">
			<data element_type="i32" shape="20" offset="0" size="80" />
			<output>
				<port id="0" precision="I32">
					<dim>20</dim>
				</port>
			</output>
		</layer>
		<layer id="4" name="Constant_9" type="Const" version="opset1">
			<data element_type="f32" shape="10, 1" offset="80" size="40" />
			<output>
				<port id="0" precision="FP32">
					<dim>10</dim>
					<dim>1</dim>
				</port>
			</output>
		</layer>
		<layer id="5" name="Constant_15/packed0" type="Const" version="opset1">
			<data element_type="i32" shape="128" offset="120" size="512" />
			<output>
				<port id="0" precision="I32">
					<dim>128</dim>
				</port>
			</output>
		</layer>
		<layer id="6" name="Constant_23" type="Const" version="opset1">
			<data element_type="f32" shape="2, 1, 1" offset="632" size="8" />
			<output>
				<port id="0" precision="FP32">
					<dim>2</dim>
					<dim>1</dim>
					<dim>1</dim>
				</port>
			</output>
		</layer>
		<layer id="7" name="ScaledDotProductAttention_24" type="MLIROp" version="ov_mlir_ext">
			<data format_version="1" mlir="func.func @&quot;all&quot;(%arg0: tensor&lt;?x?xi64>, %arg1: tensor&lt;?x?x16xf32>, %arg2: tensor&lt;?x1x?xi1>, %arg3: tensor&lt;10x16xi4> {ov_mlir_ext.packed, ov_mlir_ext.unsigned}, %arg4: tensor&lt;10x1xf32>, %arg5: tensor&lt;16x16xf16> {ov_mlir_ext.packed}, %arg6: tensor&lt;2x1x1xf32>) -> (tensor&lt;?x?x16xf32>, tensor&lt;2x?x16xf32>) {&#10;  %0 = tensor.empty() : tensor&lt;10x16xf32> loc(&quot;node 0&quot;)&#10;  %1 = linalg.generic {indexing_maps = [affine_map&lt;(d0, d1) -> (d0, d1)>, affine_map&lt;(d0, d1) -> (d0, d1)>], iterator_types = [&quot;parallel&quot;, &quot;parallel&quot;]} ins(%arg3 : tensor&lt;10x16xi4>) outs(%0 : tensor&lt;10x16xf32>) {&#10;    ^bb0(%2: i4, %3: f32):&#10;    %4 = arith.uitofp %2 : i4 to f32&#10;    linalg.yield %4 : f32&#10;  } -> tensor&lt;10x16xf32> loc(&quot;node 0&quot;)&#10;  %5 = tensor.empty() : tensor&lt;10x16xf32> loc(&quot;node 1&quot;)&#10;  %6 = linalg.generic {indexing_maps = [affine_map&lt;(d0, d1) -> (d0, d1)>, affine_map&lt;(d0, d1) -> (d0, 0)>, affine_map&lt;(d0, d1) -> (d0, d1)>], iterator_types = [&quot;parallel&quot;, &quot;parallel&quot;]} ins(%1, %arg4 : tensor&lt;10x16xf32>, tensor&lt;10x1xf32>) outs(%5 : tensor&lt;10x16xf32>) {&#10;    ^bb0(%7: f32, %8: f32, %9: f32):&#10;    %10 = arith.mulf %7, %8 : f32&#10;    linalg.yield %10 : f32&#10;  } -> tensor&lt;10x16xf32> loc(&quot;node 1&quot;)&#10;  %11 = arith.constant 0 : index loc(&quot;node 2&quot;)&#10;  %12 = tensor.dim %arg0, %11 : tensor&lt;?x?xi64> loc(&quot;node 2&quot;)&#10;  %13 = arith.constant 1 : index loc(&quot;node 2&quot;)&#10;  %14 = tensor.dim %arg0, %13 : tensor&lt;?x?xi64> loc(&quot;node 2&quot;)&#10;  %15 = tensor.empty(%12, %14) : tensor&lt;?x?x16xf32> loc(&quot;node 2&quot;)&#10;  %16 = linalg.generic {indexing_maps = [affine_map&lt;(d0, d1, d2) -> (d0, d1, d2)>], iterator_types = [&quot;parallel&quot;, &quot;parallel&quot;, &quot;parallel&quot;]} outs(%15 : tensor&lt;?x?x16xf32>) {&#10;    ^bb0(%17: f32):&#10;    %18 = linalg.index 0 : index&#10;    %19 = linalg.index 1 : index&#10;    %20 = tensor.extract %arg0[%18, %19] : tensor&lt;?x?xi64>&#10;    %21 = arith.constant 10 : i64&#10;    %22 = arith.addi %20, %21 : i64&#10;    %23 = arith.constant 0 : i64&#10;    %24 = arith.cmpi slt, %20, %23 : i64&#10;    %25 = arith.select %24, %22, %20 : i64&#10;    %26 = arith.index_cast %25 : i64 to index&#10;    %27 = linalg.index 2 : index&#10;    %28 = tensor.extract %6[%26, %27] : tensor&lt;10x16xf32>&#10;    %29 = arith.constant 0 : i64&#10;    %30 = arith.cmpi sge, %25, %29 : i64&#10;    %31 = arith.cmpi slt, %25, %21 : i64&#10;    %32 = arith.andi %30, %31 : i1&#10;    %33 = arith.constant 0.000000000e+00 : f32&#10;    %34 = arith.select %32, %28, %33 : f32&#10;    linalg.yield %34 : f32&#10;  } -> tensor&lt;?x?x16xf32> loc(&quot;node 2&quot;)&#10;  %35 = arith.constant -1 : index loc(&quot;node 3&quot;)&#10;  %36 = arith.addi %12, %35 : index loc(&quot;node 3&quot;)&#10;  %37 = arith.cmpi eq, %36, %11 : index loc(&quot;node 3&quot;)&#10;  %38 = arith.select %37, %13, %11 : index loc(&quot;node 3&quot;)&#10;  %39 = arith.cmpi ne, %38, %11 : index loc(&quot;node 3&quot;)&#10;  %40 = tensor.dim %arg1, %11 : tensor&lt;?x?x16xf32> loc(&quot;node 3&quot;)&#10;  %41 = arith.select %39, %40, %12 : index loc(&quot;node 3&quot;)&#10;  %42 = arith.muli %41, %35 : index loc(&quot;node 3&quot;)&#10;  %43 = arith.addi %42, %12 : index loc(&quot;node 3&quot;)&#10;  %44 = arith.cmpi eq, %43, %11 : index loc(&quot;node 3&quot;)&#10;  %45 = arith.select %44, %13, %11 : index loc(&quot;node 3&quot;)&#10;  %46 = arith.maxsi %45, %38 : index loc(&quot;node 3&quot;)&#10;  %47 = arith.cmpi ne, %46, %11 : index loc(&quot;node 3&quot;)&#10;  cf.assert %47, &quot;the shapes of an operation's inputs don't broadcast&quot; loc(&quot;node 3&quot;)&#10;  %48 = arith.addi %14, %35 : index loc(&quot;node 3&quot;)&#10;  %49 = arith.cmpi eq, %48, %11 : index loc(&quot;node 3&quot;)&#10;  %50 = arith.select %49, %13, %11 : index loc(&quot;node 3&quot;)&#10;  %51 = arith.cmpi ne, %50, %11 : index loc(&quot;node 3&quot;)&#10;  %52 = tensor.dim %arg1, %13 : tensor&lt;?x?x16xf32> loc(&quot;node 3&quot;)&#10;  %53 = arith.select %51, %52, %14 : index loc(&quot;node 3&quot;)&#10;  %54 = arith.muli %53, %35 : index loc(&quot;node 3&quot;)&#10;  %55 = arith.addi %54, %14 : index loc(&quot;node 3&quot;)&#10;  %56 = arith.cmpi eq, %55, %11 : index loc(&quot;node 3&quot;)&#10;  %57 = arith.select %56, %13, %11 : index loc(&quot;node 3&quot;)&#10;  %58 = arith.maxsi %50, %57 : index loc(&quot;node 3&quot;)&#10;  %59 = arith.cmpi ne, %58, %11 : index loc(&quot;node 3&quot;)&#10;  cf.assert %59, &quot;the shapes of an operation's inputs don't broadcast&quot; loc(&quot;node 3&quot;)&#10;  %60 = tensor.empty(%41, %53) : tensor&lt;?x?x16xf32> loc(&quot;node 3&quot;)&#10;  %61 = linalg.generic {indexing_maps = [affine_map&lt;(d0, d1, d2) -> (d0, d1, d2)>], iterator_types = [&quot;parallel&quot;, &quot;parallel&quot;, &quot;parallel&quot;]} outs(%60 : tensor&lt;?x?x16xf32>) {&#10;    ^bb0(%62: f32):&#10;    %63 = arith.maxsi %11, %36 : index&#10;    %64 = linalg.index 0 : index&#10;    %65 = arith.minsi %63, %64 : index&#10;    %66 = linalg.index 1 : index&#10;    %67 = arith.maxsi %11, %48 : index&#10;    %68 = arith.minsi %66, %67 : index&#10;    %69 = linalg.index 2 : index&#10;    %70 = tensor.extract %16[%65, %68, %69] : tensor&lt;?x?x16xf32>&#10;    linalg.yield %70 : f32&#10;  } -> tensor&lt;?x?x16xf32> loc(&quot;node 3&quot;)&#10;  %71 = arith.muli %40, %35 : index loc(&quot;node 3&quot;)&#10;  %72 = arith.addi %71, %41 : index loc(&quot;node 3&quot;)&#10;  %73 = arith.cmpi eq, %72, %11 : index loc(&quot;node 3&quot;)&#10;  %74 = arith.select %73, %13, %11 : index loc(&quot;node 3&quot;)&#10;  %75 = arith.addi %40, %35 : index loc(&quot;node 3&quot;)&#10;  %76 = arith.cmpi eq, %75, %11 : index loc(&quot;node 3&quot;)&#10;  %77 = arith.select %76, %13, %11 : index loc(&quot;node 3&quot;)&#10;  %78 = arith.maxsi %74, %77 : index loc(&quot;node 3&quot;)&#10;  %79 = arith.cmpi ne, %78, %11 : index loc(&quot;node 3&quot;)&#10;  cf.assert %79, &quot;the shapes of an operation's inputs don't broadcast&quot; loc(&quot;node 3&quot;)&#10;  %80 = arith.addi %52, %35 : index loc(&quot;node 3&quot;)&#10;  %81 = arith.cmpi eq, %80, %11 : index loc(&quot;node 3&quot;)&#10;  %82 = arith.select %81, %13, %11 : index loc(&quot;node 3&quot;)&#10;  %83 = arith.addi %54, %52 : index loc(&quot;node 3&quot;)&#10;  %84 = arith.cmpi eq, %83, %11 : index loc(&quot;node 3&quot;)&#10;  %85 = arith.select %84, %13, %11 : index loc(&quot;node 3&quot;)&#10;  %86 = arith.maxsi %82, %85 : index loc(&quot;node 3&quot;)&#10;  %87 = arith.cmpi ne, %86, %11 : index loc(&quot;node 3&quot;)&#10;  cf.assert %87, &quot;the shapes of an operation's inputs don't broadcast&quot; loc(&quot;node 3&quot;)&#10;  %88 = tensor.empty(%41, %53) : tensor&lt;?x?x16xf32> loc(&quot;node 3&quot;)&#10;  %89 = linalg.generic {indexing_maps = [affine_map&lt;(d0, d1, d2) -> (d0, d1, d2)>], iterator_types = [&quot;parallel&quot;, &quot;parallel&quot;, &quot;parallel&quot;]} outs(%88 : tensor&lt;?x?x16xf32>) {&#10;    ^bb0(%90: f32):&#10;    %91 = linalg.index 0 : index&#10;    %92 = arith.maxsi %75, %11 : index&#10;    %93 = arith.minsi %91, %92 : index&#10;    %94 = arith.maxsi %11, %80 : index&#10;    %95 = linalg.index 1 : index&#10;    %96 = arith.minsi %94, %95 : index&#10;    %97 = linalg.index 2 : index&#10;    %98 = tensor.extract %arg1[%93, %96, %97] : tensor&lt;?x?x16xf32>&#10;    linalg.yield %98 : f32&#10;  } -> tensor&lt;?x?x16xf32> loc(&quot;node 3&quot;)&#10;  %99 = tensor.empty(%41, %53) : tensor&lt;?x?x16xf32> loc(&quot;node 3&quot;)&#10;  %100 = linalg.generic {indexing_maps = [affine_map&lt;(d0, d1, d2) -> (d0, d1, d2)>, affine_map&lt;(d0, d1, d2) -> (d0, d1, d2)>, affine_map&lt;(d0, d1, d2) -> (d0, d1, d2)>], iterator_types = [&quot;parallel&quot;, &quot;parallel&quot;, &quot;parallel&quot;]} ins(%61, %89 : tensor&lt;?x?x16xf32>, tensor&lt;?x?x16xf32>) outs(%99 : tensor&lt;?x?x16xf32>) {&#10;    ^bb0(%101: f32, %102: f32, %103: f32):&#10;    %104 = arith.addf %101, %102 : f32&#10;    linalg.yield %104 : f32&#10;  } -> tensor&lt;?x?x16xf32> loc(&quot;node 3&quot;)&#10;  %105 = tensor.empty() : tensor&lt;16x16xf32> loc(&quot;node 4&quot;)&#10;  %106 = linalg.generic {indexing_maps = [affine_map&lt;(d0, d1) -> (d0, d1)>, affine_map&lt;(d0, d1) -> (d0, d1)>], iterator_types = [&quot;parallel&quot;, &quot;parallel&quot;]} ins(%arg5 : tensor&lt;16x16xf16>) outs(%105 : tensor&lt;16x16xf32>) {&#10;    ^bb0(%107: f16, %108: f32):&#10;    %109 = arith.extf %107 : f16 to f32&#10;    linalg.yield %109 : f32&#10;  } -> tensor&lt;16x16xf32> loc(&quot;node 4&quot;)&#10;  %110 = arith.constant 0.000000000e+00 : f32 loc(&quot;node 5&quot;)&#10;  %111 = tensor.empty(%41, %53) : tensor&lt;?x?x16xf32> loc(&quot;node 5&quot;)&#10;  %112 = linalg.fill ins(%110 : f32) outs(%111 : tensor&lt;?x?x16xf32>) -> tensor&lt;?x?x16xf32> loc(&quot;node 5&quot;)&#10;  %113 = linalg.generic {indexing_maps = [affine_map&lt;(d0, d1, d2, d3) -> (d0, d1, d3)>, affine_map&lt;(d0, d1, d2, d3) -> (d2, d3)>, affine_map&lt;(d0, d1, d2, d3) -> (d0, d1, d2)>], iterator_types = [&quot;parallel&quot;, &quot;parallel&quot;, &quot;parallel&quot;, &quot;reduction&quot;]} ins(%100, %106 : tensor&lt;?x?x16xf32>, tensor&lt;16x16xf32>) outs(%112 : tensor&lt;?x?x16xf32>) {&#10;    ^bb0(%114: f32, %115: f32, %116: f32):&#10;    %117 = arith.mulf %114, %115 : f32&#10;    %118 = arith.addf %116, %117 : f32&#10;    linalg.yield %118 : f32&#10;  } -> tensor&lt;?x?x16xf32> loc(&quot;node 5&quot;)&#10;  %119 = arith.constant 0.000000000e+00 : f32 loc(&quot;node 6&quot;)&#10;  %120 = tensor.empty(%41, %53) : tensor&lt;?x?xf32> loc(&quot;node 6&quot;)&#10;  %121 = linalg.fill ins(%119 : f32) outs(%120 : tensor&lt;?x?xf32>) -> tensor&lt;?x?xf32> loc(&quot;node 6&quot;)&#10;  %122 = linalg.generic {indexing_maps = [affine_map&lt;(d0, d1, d2) -> (d0, d1, d2)>, affine_map&lt;(d0, d1, d2) -> (d0, d1)>], iterator_types = [&quot;parallel&quot;, &quot;parallel&quot;, &quot;reduction&quot;]} ins(%113 : tensor&lt;?x?x16xf32>) outs(%121 : tensor&lt;?x?xf32>) {&#10;    ^bb0(%123: f32, %124: f32):&#10;    %125 = arith.addf %124, %123 : f32&#10;    linalg.yield %125 : f32&#10;  } -> tensor&lt;?x?xf32> loc(&quot;node 6&quot;)&#10;  %126 = tensor.empty(%41, %53) : tensor&lt;?x?xf32> loc(&quot;node 6&quot;)&#10;  %127 = linalg.generic {indexing_maps = [affine_map&lt;(d0, d1) -> (d0, d1)>, affine_map&lt;(d0, d1) -> (d0, d1)>], iterator_types = [&quot;parallel&quot;, &quot;parallel&quot;]} ins(%122 : tensor&lt;?x?xf32>) outs(%126 : tensor&lt;?x?xf32>) {&#10;    ^bb0(%128: f32, %129: f32):&#10;    %130 = arith.constant 1.600000000e+01 : f32&#10;    %131 = arith.divf %128, %130 : f32&#10;    linalg.yield %131 : f32&#10;  } -> tensor&lt;?x?xf32> loc(&quot;node 6&quot;)&#10;  %132 = tensor.from_elements %41, %53, %13 : tensor&lt;3xindex> loc(&quot;node 6&quot;)&#10;  %133 = tensor.reshape %127(%132) : (tensor&lt;?x?xf32>, tensor&lt;3xindex>) -> tensor&lt;?x?x1xf32> loc(&quot;node 6&quot;)&#10;  %134 = tensor.empty(%41, %53) : tensor&lt;?x?x16xf32> loc(&quot;node 6&quot;)&#10;  %135 = linalg.generic {indexing_maps = [affine_map&lt;(d0, d1, d2) -> (d0, d1, d2)>, affine_map&lt;(d0, d1, d2) -> (d0, d1, 0)>, affine_map&lt;(d0, d1, d2) -> (d0, d1, d2)>], iterator_types = [&quot;parallel&quot;, &quot;parallel&quot;, &quot;parallel&quot;]} ins(%113, %133 : tensor&lt;?x?x16xf32>, tensor&lt;?x?x1xf32>) outs(%134 : tensor&lt;?x?x16xf32>) {&#10;    ^bb0(%136: f32, %137: f32, %138: f32):&#10;    %139 = arith.subf %136, %137 : f32&#10;    linalg.yield %139 : f32&#10;  } -> tensor&lt;?x?x16xf32> loc(&quot;node 6&quot;)&#10;  %140 = tensor.empty(%41, %53) : tensor&lt;?x?x16xf32> loc(&quot;node 6&quot;)&#10;  %141 = linalg.generic {indexing_maps = [affine_map&lt;(d0, d1, d2) -> (d0, d1, d2)>, affine_map&lt;(d0, d1, d2) -> (d0, d1, d2)>], iterator_types = [&quot;parallel&quot;, &quot;parallel&quot;, &quot;parallel&quot;]} ins(%135 : tensor&lt;?x?x16xf32>) outs(%140 : tensor&lt;?x?x16xf32>) {&#10;    ^bb0(%142: f32, %143: f32):&#10;    %144 = arith.mulf %142, %142 : f32&#10;    linalg.yield %144 : f32&#10;  } -> tensor&lt;?x?x16xf32> loc(&quot;node 6&quot;)&#10;  %145 = arith.constant 0.000000000e+00 : f32 loc(&quot;node 6&quot;)&#10;  %146 = tensor.empty(%41, %53) : tensor&lt;?x?xf32> loc(&quot;node 6&quot;)&#10;  %147 = linalg.fill ins(%145 : f32) outs(%146 : tensor&lt;?x?xf32>) -> tensor&lt;?x?xf32> loc(&quot;node 6&quot;)&#10;  %148 = linalg.generic {indexing_maps = [affine_map&lt;(d0, d1, d2) -> (d0, d1, d2)>, affine_map&lt;(d0, d1, d2) -> (d0, d1)>], iterator_types = [&quot;parallel&quot;, &quot;parallel&quot;, &quot;reduction&quot;]} ins(%141 : tensor&lt;?x?x16xf32>) outs(%147 : tensor&lt;?x?xf32>) {&#10;    ^bb0(%149: f32, %150: f32):&#10;    %151 = arith.addf %150, %149 : f32&#10;    linalg.yield %151 : f32&#10;  } -> tensor&lt;?x?xf32> loc(&quot;node 6&quot;)&#10;  %152 = tensor.empty(%41, %53) : tensor&lt;?x?xf32> loc(&quot;node 6&quot;)&#10;  %153 = linalg.generic {indexing_maps = [affine_map&lt;(d0, d1) -> (d0, d1)>, affine_map&lt;(d0, d1) -> (d0, d1)>], iterator_types = [&quot;parallel&quot;, &quot;parallel&quot;]} ins(%148 : tensor&lt;?x?xf32>) outs(%152 : tensor&lt;?x?xf32>) {&#10;    ^bb0(%154: f32, %155: f32):&#10;    %156 = arith.constant 1.600000000e+01 : f32&#10;    %157 = arith.divf %154, %156 : f32&#10;    linalg.yield %157 : f32&#10;  } -> tensor&lt;?x?xf32> loc(&quot;node 6&quot;)&#10;  %158 = tensor.from_elements %41, %53, %13 : tensor&lt;3xindex> loc(&quot;node 6&quot;)&#10;  %159 = tensor.reshape %153(%158) : (tensor&lt;?x?xf32>, tensor&lt;3xindex>) -> tensor&lt;?x?x1xf32> loc(&quot;node 6&quot;)&#10;  %160 = tensor.empty(%41, %53) : tensor&lt;?x?x1xf32> loc(&quot;node 6&quot;)&#10;  %161 = linalg.generic {indexing_maps = [affine_map&lt;(d0, d1, d2) -> (d0, d1, d2)>, affine_map&lt;(d0, d1, d2) -> (d0, d1, d2)>], iterator_types = [&quot;parallel&quot;, &quot;parallel&quot;, &quot;parallel&quot;]} ins(%159 : tensor&lt;?x?x1xf32>) outs(%160 : tensor&lt;?x?x1xf32>) {&#10;    ^bb0(%162: f32, %163: f32):&#10;    %164 = arith.constant 9.999999747e-06 : f32&#10;    %165 = arith.addf %162, %164 : f32&#10;    %166 = math.sqrt %165 : f32&#10;    %167 = arith.constant 1.000000000e+00 : f32&#10;    %168 = arith.divf %167, %166 : f32&#10;    linalg.yield %168 : f32&#10;  } -> tensor&lt;?x?x1xf32> loc(&quot;node 6&quot;)&#10;  %169 = tensor.empty(%41, %53) : tensor&lt;?x?x16xf32> loc(&quot;node 6&quot;)&#10;  %170 = linalg.generic {indexing_maps = [affine_map&lt;(d0, d1, d2) -> (d0, d1, d2)>, affine_map&lt;(d0, d1, d2) -> (d0, d1, 0)>, affine_map&lt;(d0, d1, d2) -> (d0, d1, d2)>], iterator_types = [&quot;parallel&quot;, &quot;parallel&quot;, &quot;parallel&quot;]} ins(%135, %161 : tensor&lt;?x?x16xf32>, tensor&lt;?x?x1xf32>) outs(%169 : tensor&lt;?x?x16xf32>) {&#10;    ^bb0(%171: f32, %172: f32, %173: f32):&#10;    %174 = arith.mulf %171, %172 : f32&#10;    linalg.yield %174 : f32&#10;  } -> tensor&lt;?x?x16xf32> loc(&quot;node 6&quot;)&#10;  %175 = arith.constant 2.500000000e-01 : f32 loc(&quot;node 7&quot;)&#10;  %176 = tensor.empty(%41, %53) : tensor&lt;?x?x16xf32> loc(&quot;node 7&quot;)&#10;  %177 = &quot;ov_mlir_ext.attention&quot;(%170, %170, %100, %175, %176) {causal = true, extras = []} : (tensor&lt;?x?x16xf32>, tensor&lt;?x?x16xf32>, tensor&lt;?x?x16xf32>, f32, tensor&lt;?x?x16xf32>) -> tensor&lt;?x?x16xf32> loc(&quot;node 7&quot;)&#10;  %178 = arith.minsi %13, %53 : index loc(&quot;node 8&quot;)&#10;  %179 = arith.constant 99 : index loc(&quot;node 8&quot;)&#10;  %180 = arith.minsi %179, %53 : index loc(&quot;node 8&quot;)&#10;  %181 = arith.muli %178, %35 : index loc(&quot;node 8&quot;)&#10;  %182 = arith.addi %180, %181 : index loc(&quot;node 8&quot;)&#10;  %183 = arith.maxsi %182, %11 : index loc(&quot;node 8&quot;)&#10;  %184 = arith.addi %183, %13 : index loc(&quot;node 8&quot;)&#10;  %185 = arith.constant 2 : index loc(&quot;node 8&quot;)&#10;  %186 = arith.floordivsi %184, %185 : index loc(&quot;node 8&quot;)&#10;  %187 = tensor.extract_slice %100[0, %178, 0] [%41, %186, 16] [1, 2, 1] : tensor&lt;?x?x16xf32> to tensor&lt;?x?x16xf32> loc(&quot;node 8&quot;)&#10;  %188 = tensor.concat dim(1) %177, %187 : (tensor&lt;?x?x16xf32>, tensor&lt;?x?x16xf32>) -> tensor&lt;?x?x16xf32> loc(&quot;node 9&quot;)&#10;  %189 = arith.constant 2.500000000e-01 : f32 loc(&quot;node 10&quot;)&#10;  %190 = tensor.empty(%53) : tensor&lt;2x?x16xf32> loc(&quot;node 10&quot;)&#10;  %191 = &quot;ov_mlir_ext.attention&quot;(%170, %100, %100, %189, %190, %arg2, %arg6) {causal = false, extras = [&quot;mask&quot;, &quot;sink&quot;]} : (tensor&lt;?x?x16xf32>, tensor&lt;?x?x16xf32>, tensor&lt;?x?x16xf32>, f32, tensor&lt;2x?x16xf32>, tensor&lt;?x1x?xi1>, tensor&lt;2x1x1xf32>) -> tensor&lt;2x?x16xf32> loc(&quot;node 10&quot;)&#10;  return %188, %191 : tensor&lt;?x?x16xf32>, tensor&lt;2x?x16xf32>&#10;}&#10;" options="{&quot;precision&quot;: null, &quot;nodes&quot;: [&quot;Convert_8&quot;, &quot;Multiply_10&quot;, &quot;Gather_12&quot;, &quot;Add_13&quot;, &quot;Convert_16&quot;, &quot;MatMul_17&quot;, &quot;MVN_19&quot;, &quot;ScaledDotProductAttention_25&quot;, &quot;Slice_30&quot;, &quot;Concat_31&quot;, &quot;ScaledDotProductAttention_24&quot;]}" />
			<input>
				<port id="0" precision="I64">
					<dim>-1</dim>
					<dim>-1</dim>
				</port>
				<port id="1" precision="FP32">
					<dim>-1</dim>
					<dim>-1</dim>
					<dim>16</dim>
				</port>
				<port id="2" precision="BOOL">
					<dim>-1</dim>
					<dim>1</dim>
					<dim>-1</dim>
				</port>
				<port id="3" precision="I32">
					<dim>20</dim>
				</port>
				<port id="4" precision="FP32">
					<dim>10</dim>
					<dim>1</dim>
				</port>
				<port id="5" precision="I32">
					<dim>128</dim>
				</port>
				<port id="6" precision="FP32">
					<dim>2</dim>
					<dim>1</dim>
					<dim>1</dim>
				</port>
			</input>
			<output>
				<port id="7" precision="FP32" names="causal">
					<dim>-1</dim>
					<dim>-1</dim>
					<dim>16</dim>
				</port>
				<port id="8" precision="FP32" names="masked">
					<dim>2</dim>
					<dim>-1</dim>
					<dim>16</dim>
				</port>
			</output>
		</layer>
		<layer id="8" name="Result_32" type="Result" version="opset1" output_names="masked">
			<input>
				<port id="0" precision="FP32">
					<dim>2</dim>
					<dim>-1</dim>
					<dim>16</dim>
				</port>
			</input>
		</layer>
		<layer id="9" name="Result_33" type="Result" version="opset1" output_names="causal">
			<input>
				<port id="0" precision="FP32">
					<dim>-1</dim>
					<dim>-1</dim>
					<dim>16</dim>
				</port>
			</input>
		</layer>
	</layers>
	<edges>
		<edge from-layer="0" from-port="0" to-layer="7" to-port="1" />
		<edge from-layer="1" from-port="0" to-layer="7" to-port="2" />
		<edge from-layer="2" from-port="0" to-layer="7" to-port="0" />
		<edge from-layer="3" from-port="0" to-layer="7" to-port="3" />
		<edge from-layer="4" from-port="0" to-layer="7" to-port="4" />
		<edge from-layer="5" from-port="0" to-layer="7" to-port="5" />
		<edge from-layer="6" from-port="0" to-layer="7" to-port="6" />
		<edge from-layer="7" from-port="8" to-layer="8" to-port="0" />
		<edge from-layer="7" from-port="7" to-layer="9" to-port="0" />
	</edges>
	<rt_info>
		<info name="OpenVINO Runtime" value="2026.5.1-23908-ab249a03430-releases/2026/5.1" />
	</rt_info>
</net>
