# ReplicaCAD has no ObjectNav benchmark. Its furniture is made to be moved, so here all of it is
# held still and is in the way. Its articulated pieces need a habitat-sim with Bullet.
base: hssd
furniture: all
