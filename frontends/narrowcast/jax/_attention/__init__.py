"""What runs behind `attention.dot_product_attention`: its kernels, on one device or on a mesh."""
