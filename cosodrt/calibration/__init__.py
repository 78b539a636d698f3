"""Post-training quantisation of a bundle to INT8 or FP8, as explicit Q/DQ. It needs neither PyTorch nor a GPU.

`calibrator.calibrate` is the entry point. These terms have one meaning throughout the package:

- A *layer* is a convolution or a matrix product with stored weights, which can be quantised.
- Its *range* is the largest magnitude that its input reached on the calibration images.
- Its *work* is the number of multiply-adds that it does for one image.
- Its *sensitivity* is the error in the networks' outputs when it alone is quantised.
- The *loss* is the change in S-measure from the original maps to the quantised ones, on the validation images.
- A *reference error* is the relative error of a network's output against the PyTorch output that the bundle stores.
"""
