# habitat-lab's ObjectNav on ProcTHOR, which has HSSD's settings.
base: hssd
