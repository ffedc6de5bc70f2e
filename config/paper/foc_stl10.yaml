# The last row of Table 8 in FOC's supplement. base/foc.yaml gives the sources of the other values.
extends: base/foc.yaml
# The supplement specifies the dataset, and a ResNet50v2 with ImageNet weights. timm's weights differ from Keras's.
dataset: stl10
num_labels: 5000
net: timm/resnetv2_50.a1h_in1k
