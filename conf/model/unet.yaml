# A small U-Net, for segmentation.
_target_: runner.models.unet.UNet
width: 16  # filters at full size, which double at each level
depth: 3   # how often the image is halved
