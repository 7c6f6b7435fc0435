// PaLiS's soft rasterizer fused with its Dice loss and gradient. reference.py is the same arithmetic in torch.
//
// With overlap = sum(v t) and size = sum(v v + t t) over rasterized values v and targets t, the loss is 1 - dice, and
// its gradient is 2 / size * (dice * sum(v dv) - sum(t dv)). Both inner sums are local to a patch, so each patch is
// rasterized once. The per-patch functions also compile for the host, where they are tested without a GPU.

#include <math.h>

#define HOST_DEVICE __host__ __device__ inline

constexpr float DISTANCE_EPSILON_PX2 = 1e-4f;
constexpr float MIN_SQUARED_LENGTH_PX2 = 1e-12f;
constexpr float DICE_SMOOTHING = 1.0f;
constexpr int WARP_SIZE = 32;

struct Config {
    int column_count;  // Patches in a row of the image.
    int patch_px;
    float tau_inv;
    float projection_factor;
    int squared;
};

// Adds the patch's overlap and size to `sums`. Writes sum(v dv) and sum(t dv), each by the four coordinates.
HOST_DEVICE void accumulate_patch(long long patch, const float* segments, const float* target, Config config,
                                  float2& sums, float* moments) {
    const float x0 = segments[4 * patch], y0 = segments[4 * patch + 1];
    const float dx = segments[4 * patch + 2] - x0, dy = segments[4 * patch + 3] - y0;
    const float squared_length = dx * dx + dy * dy;
    // The images of a batch are contiguous in memory, so a patch's address needs no image index.
    const long long width = (long long)config.column_count * config.patch_px;
    const float* pixels = target + (patch / config.column_count * width + patch % config.column_count) * config.patch_px;
    float moment_sums[8] = {};
    for (int row = 0; row < config.patch_px; ++row) {
#pragma unroll 4
        for (int column = 0; column < config.patch_px; ++column) {
            const float x = column + 0.5f - x0, y = row + 0.5f - y0;
            const float projection = (x * dx + y * dy) / fmaxf(squared_length, MIN_SQUARED_LENGTH_PX2);
            const bool is_outside = projection < 0.0f || projection > 1.0f || squared_length < MIN_SQUARED_LENGTH_PX2;
            const float rate = (is_outside ? config.projection_factor : 1.0f) / config.tau_inv;
            const float fraction = fminf(fmaxf(projection, 0.0f), 1.0f);  // Of the segment, to its nearest point.
            const float offset_x = x - fraction * dx, offset_y = y - fraction * dy;
            const float squared_distance = offset_x * offset_x + offset_y * offset_y;
            const float distance = config.squared ? squared_distance : sqrtf(squared_distance + DISTANCE_EPSILON_PX2);
            const float value = expf(-rate * distance), expected = pixels[row * width + column];  // Equation 3.
            sums.x += value * expected;
            sums.y += value * value + expected * expected;
            const float slope = value * rate * (config.squared ? 2.0f : 1.0f / distance);
            const float start_slope = slope * (1.0f - fraction), end_slope = slope * fraction;
            const float derivatives[4] = {start_slope * offset_x, start_slope * offset_y, end_slope * offset_x,
                                          end_slope * offset_y};
            for (int index = 0; index < 4; ++index) {
                moment_sums[index] += value * derivatives[index];
                moment_sums[4 + index] += expected * derivatives[index];
            }
        }
    }
    for (int index = 0; index < 8; ++index) moments[8 * patch + index] = moment_sums[index];
}

HOST_DEVICE float compute_dice(float2 totals) {
    return (2.0f * totals.x + DICE_SMOOTHING) / (totals.y + DICE_SMOOTHING);
}

HOST_DEVICE void write_patch_gradient(long long patch, bool is_active, const float* moments, float2 totals,
                                      float* gradient) {
    const float dice = compute_dice(totals), scale = 2.0f / (totals.y + DICE_SMOOTHING);
    for (int index = 0; index < 4; ++index)
        gradient[4 * patch + index] =
            is_active ? scale * (dice * moments[8 * patch + index] - moments[8 * patch + 4 + index]) : 0.0f;
}

// Gives every thread the sum over its block. Unlike atomic adds, the order is fixed, so results are repeatable.
__device__ inline float2 sum_over_block(float2 value) {
    __shared__ float2 warp_sums[WARP_SIZE];
    for (int offset = WARP_SIZE / 2; offset; offset /= 2) {
        value.x += __shfl_down_sync(0xffffffff, value.x, offset);
        value.y += __shfl_down_sync(0xffffffff, value.y, offset);
    }
    if (threadIdx.x % WARP_SIZE == 0) warp_sums[threadIdx.x / WARP_SIZE] = value;
    __syncthreads();
    float2 total = {};
    for (unsigned warp = 0; warp < blockDim.x / WARP_SIZE; ++warp)
        total = {total.x + warp_sums[warp].x, total.y + warp_sums[warp].y};
    return total;
}

// Both kernels take the same grid, and a block size that is a multiple of the warp size.
extern "C" __global__ void accumulate_dice(const float* segments, const float* target, const unsigned char* active,
                                           float2* block_sums, float* moments, int patch_count, int column_count,
                                           int patch_px, float tau_inv, float projection_factor, int squared) {
    const Config config = {column_count, patch_px, tau_inv, projection_factor, squared};
    float2 sums = {};
    for (long long patch = blockIdx.x * blockDim.x + threadIdx.x; patch < patch_count; patch += gridDim.x * blockDim.x)
        if (active[patch]) accumulate_patch(patch, segments, target, config, sums, moments);
    sums = sum_over_block(sums);
    if (threadIdx.x == 0) block_sums[blockIdx.x] = sums;
}

extern "C" __global__ void finalize_dice(const unsigned char* active, const float2* block_sums, const float* moments,
                                         float* loss, float* gradient, int patch_count) {
    float2 totals = {};
    for (unsigned block = threadIdx.x; block < gridDim.x; block += blockDim.x)
        totals = {totals.x + block_sums[block].x, totals.y + block_sums[block].y};
    totals = sum_over_block(totals);
    if (blockIdx.x == 0 && threadIdx.x == 0) *loss = 1.0f - compute_dice(totals);
    for (long long patch = blockIdx.x * blockDim.x + threadIdx.x; patch < patch_count; patch += gridDim.x * blockDim.x)
        write_patch_gradient(patch, active[patch], moments, totals, gradient);
}
