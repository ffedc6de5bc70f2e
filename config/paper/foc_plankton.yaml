# The plankton setting of FOC's supplement, for a table of votes: pass it as --data.
# base/foc.yaml gives the sources of the other values.
extends: base/foc.yaml
dataset: folder
# From the supplement's section 3.1 and Table 2. Change the class names to those of your table.
vote_agreement: 1
max_labels: 400
foc_balanced: True
merge_classes:
  Detritus: Detritus*
  Rhizaria Phaeodaria: Rhizaria Phaeodaria*
keep_classes:
  - Bubbles
  - Detritus
  - Trichodesmium Tuft
  - Trichodesmium Puff
  - Rhizaria Phaeodaria
  - Collodaria black
  - Collodaria globule
  - Crust copepod
  - Shrimp like
# Chosen by this project.
net: timm/resnetv2_50.a1h_in1k
symmetry: all
