/* An orbit search of K-Stacker's design: Kepler's equation once for each shape, then the nearest pixel of a
   signal and a variance map for each orientation and epoch. It returns the best squared score. */
#include <math.h>

float search(int n_shapes, const float *shapes, int n_views, const float *views, int n_epochs, const float *years,
             int side, const float *maps) {
    float best = 0, centre = (side - 1) / 2.0f + 0.5f, x[n_epochs], y[n_epochs];
    for (int s = 0; s < n_shapes; s++) {
        float size_px = shapes[4 * s], ecc = shapes[4 * s + 1], phase = shapes[4 * s + 2], rate = shapes[4 * s + 3];
        for (int k = 0; k < n_epochs; k++) {
            float mean = fmodf(phase + rate * years[k], 6.2831853f), anomaly = 3.1415927f;
            for (int step = 0; step < 8; step++)
                anomaly -= (anomaly - ecc * sinf(anomaly) - mean) / (1 - ecc * cosf(anomaly));
            x[k] = size_px * (cosf(anomaly) - ecc);
            y[k] = size_px * sqrtf(1 - ecc * ecc) * sinf(anomaly);
        }
        for (const float *view = views; view < views + 4 * n_views; view += 4) {
            float signal = 0, variance = 1e-20f;
            for (int k = 0; k < n_epochs; k++) {
                unsigned column = (int)(centre + view[0] * x[k] + view[1] * y[k]);
                unsigned row = (int)(centre + view[2] * x[k] + view[3] * y[k]);
                if (column < side && row < side) {
                    const float *pixel = maps + 2 * (((long)k * side + row) * side + column);
                    signal += pixel[0];
                    variance += pixel[1];
                }
            }
            if (signal * fabsf(signal) > best * variance) best = signal * signal / variance;
        }
    }
    return best;
}
