"""One reader for each input format. Each returns the images and their labels as an `AnnotationSet`."""
