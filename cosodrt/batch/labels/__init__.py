"""Writing a run's maps as labels for trainers, in the formats of COCO and YOLO.

The labels are made from the map files once all groups are done, a few images at a time. So it makes no difference
whether a group ran here, ran on a Ray worker, or was skipped by `--resume`.
"""
