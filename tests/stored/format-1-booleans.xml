<?xml version="1.0"?>
<net name="edges" version="11">
	<layers>
		<layer id="0" name="a" type="Parameter" version="opset1">
			<data shape="4" element_type="f32" />
			<output>
				<port id="0" precision="FP32" names="a">
					<dim>4</dim>
				</port>
			</output>
		</layer>
		<layer id="1" name="b" type="Parameter" version="opset1">
			<data shape="4" element_type="f32" />
			<output>
				<port id="0" precision="FP32" names="b">
					<dim>4</dim>
				</port>
			</output>
		</layer>
		<layer id="2" name="Less_5" type="MLIROp" version="ov_mlir_ext">
			<data format_version="1" mlir="func.func @&quot;all&quot;(%arg0: tensor&lt;4xf32>, %arg1: tensor&lt;4xf32>) -> (tensor&lt;4xi32> {ov_mlir_ext.unsigned}, tensor&lt;4xi1>, tensor&lt;4xi1>) {&#10;  %0 = tensor.empty() : tensor&lt;4xf32> loc(&quot;node 0&quot;)&#10;  %1 = linalg.generic {indexing_maps = [affine_map&lt;(d0) -> (d0)>, affine_map&lt;(d0) -> (d0)>, affine_map&lt;(d0) -> (d0)>], iterator_types = [&quot;parallel&quot;]} ins(%arg0, %arg1 : tensor&lt;4xf32>, tensor&lt;4xf32>) outs(%0 : tensor&lt;4xf32>) {&#10;    ^bb0(%2: f32, %3: f32, %4: f32):&#10;    %5 = arith.addf %2, %3 : f32&#10;    linalg.yield %5 : f32&#10;  } -> tensor&lt;4xf32> loc(&quot;node 0&quot;)&#10;  %6 = tensor.empty() : tensor&lt;4xi32> loc(&quot;node 1&quot;)&#10;  %7 = linalg.generic {indexing_maps = [affine_map&lt;(d0) -> (d0)>, affine_map&lt;(d0) -> (d0)>], iterator_types = [&quot;parallel&quot;]} ins(%1 : tensor&lt;4xf32>) outs(%6 : tensor&lt;4xi32>) {&#10;    ^bb0(%8: f32, %9: i32):&#10;    %10 = arith.fptoui %8 : f32 to i32&#10;    linalg.yield %10 : i32&#10;  } -> tensor&lt;4xi32> loc(&quot;node 1&quot;)&#10;  %11 = tensor.empty() : tensor&lt;4xf32> loc(&quot;node 2&quot;)&#10;  %12 = linalg.generic {indexing_maps = [affine_map&lt;(d0) -> (d0)>, affine_map&lt;(d0) -> (d0)>, affine_map&lt;(d0) -> (d0)>], iterator_types = [&quot;parallel&quot;]} ins(%arg1, %arg1 : tensor&lt;4xf32>, tensor&lt;4xf32>) outs(%11 : tensor&lt;4xf32>) {&#10;    ^bb0(%13: f32, %14: f32, %15: f32):&#10;    %16 = arith.mulf %13, %14 : f32&#10;    linalg.yield %16 : f32&#10;  } -> tensor&lt;4xf32> loc(&quot;node 2&quot;)&#10;  %17 = tensor.empty() : tensor&lt;4xi1> loc(&quot;node 3&quot;)&#10;  %18 = linalg.generic {indexing_maps = [affine_map&lt;(d0) -> (d0)>, affine_map&lt;(d0) -> (d0)>, affine_map&lt;(d0) -> (d0)>], iterator_types = [&quot;parallel&quot;]} ins(%1, %12 : tensor&lt;4xf32>, tensor&lt;4xf32>) outs(%17 : tensor&lt;4xi1>) {&#10;    ^bb0(%19: f32, %20: f32, %21: i1):&#10;    %22 = arith.cmpf ogt, %19, %20 : f32&#10;    linalg.yield %22 : i1&#10;  } -> tensor&lt;4xi1> loc(&quot;node 3&quot;)&#10;  %23 = tensor.empty() : tensor&lt;4xi1> loc(&quot;node 4&quot;)&#10;  %24 = linalg.generic {indexing_maps = [affine_map&lt;(d0) -> (d0)>, affine_map&lt;(d0) -> (d0)>, affine_map&lt;(d0) -> (d0)>], iterator_types = [&quot;parallel&quot;]} ins(%1, %12 : tensor&lt;4xf32>, tensor&lt;4xf32>) outs(%23 : tensor&lt;4xi1>) {&#10;    ^bb0(%25: f32, %26: f32, %27: i1):&#10;    %28 = arith.cmpf olt, %25, %26 : f32&#10;    linalg.yield %28 : i1&#10;  } -> tensor&lt;4xi1> loc(&quot;node 4&quot;)&#10;  return %7, %18, %24 : tensor&lt;4xi32>, tensor&lt;4xi1>, tensor&lt;4xi1>&#10;}&#10;" options="{&quot;precision&quot;: null, &quot;nodes&quot;: [&quot;Add_3&quot;, &quot;Convert_7&quot;, &quot;Multiply_4&quot;, &quot;Greater_6&quot;, &quot;Less_5&quot;]}" />
			<input>
				<port id="0" precision="FP32">
					<dim>4</dim>
				</port>
				<port id="1" precision="FP32">
					<dim>4</dim>
				</port>
			</input>
			<output>
				<port id="2" precision="U32" names="Result_10">
					<dim>4</dim>
				</port>
				<port id="3" precision="U8">
					<dim>4</dim>
				</port>
				<port id="4" precision="U8">
					<dim>4</dim>
				</port>
			</output>
		</layer>
		<layer id="3" name="Less_5/convert1" type="Convert" version="opset1">
			<data destination_type="boolean" />
			<input>
				<port id="0" precision="U8">
					<dim>4</dim>
				</port>
			</input>
			<output>
				<port id="1" precision="BOOL" names="Result_9">
					<dim>4</dim>
				</port>
			</output>
		</layer>
		<layer id="4" name="Less_5/convert2" type="Convert" version="opset1">
			<data destination_type="boolean" />
			<input>
				<port id="0" precision="U8">
					<dim>4</dim>
				</port>
			</input>
			<output>
				<port id="1" precision="BOOL" names="Result_8">
					<dim>4</dim>
				</port>
			</output>
		</layer>
		<layer id="5" name="Result_8" type="Result" version="opset1" output_names="Result_8">
			<input>
				<port id="0" precision="BOOL">
					<dim>4</dim>
				</port>
			</input>
		</layer>
		<layer id="6" name="Result_9" type="Result" version="opset1" output_names="Result_9">
			<input>
				<port id="0" precision="BOOL">
					<dim>4</dim>
				</port>
			</input>
		</layer>
		<layer id="7" name="Result_10" type="Result" version="opset1" output_names="Result_10">
			<input>
				<port id="0" precision="U32">
					<dim>4</dim>
				</port>
			</input>
		</layer>
	</layers>
	<edges>
		<edge from-layer="0" from-port="0" to-layer="2" to-port="0" />
		<edge from-layer="1" from-port="0" to-layer="2" to-port="1" />
		<edge from-layer="2" from-port="3" to-layer="3" to-port="0" />
		<edge from-layer="2" from-port="4" to-layer="4" to-port="0" />
		<edge from-layer="2" from-port="2" to-layer="7" to-port="0" />
		<edge from-layer="3" from-port="1" to-layer="6" to-port="0" />
		<edge from-layer="4" from-port="1" to-layer="5" to-port="0" />
	</edges>
	<rt_info>
		<info name="OpenVINO Runtime" value="2026.5.1-23908-ab249a03430-releases/2026/5.1" />
	</rt_info>
</net>
