// One thread counts its window's pixels that are darker than the centre. The image's edge repeats.
__global__ void rank_transform(const float* image, float* ranks, int height, int width, int radius) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= height * width) return;
  int y = i / width;
  int x = i % width;
  int darker = 0;
  for (int dy = -radius; dy <= radius; ++dy) {
    for (int dx = -radius; dx <= radius; ++dx) {
      int row = min(max(y + dy, 0), height - 1);
      int column = min(max(x + dx, 0), width - 1);
      darker += image[row * width + column] < image[i];
    }
  }
  ranks[i] = darker;
}
