# ImageNav in generated houses. With --protocol houses-instance-imagenav, it serves that task too.
base: houses-gru
protocol: houses-imagenav
schedule: {epochs: 4}
