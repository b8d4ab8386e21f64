package tumamba.core

/** The transform that makes a stored image upright: flips, then a transpose. Entries are in EXIF's order, 1 to 8. */
enum class Orientation(internal val flipsX: Boolean, internal val flipsY: Boolean, val isTransposed: Boolean) {
    UPRIGHT(false, false, false),
    MIRROR(true, false, false),
    ROTATE_180(true, true, false),
    FLIP(false, true, false),
    TRANSPOSE(false, false, true),
    ROTATE_90(false, true, true),
    TRANSVERSE(true, true, true),
    ROTATE_270(true, false, true);

    /** Returns the index of pixel ([x], [y]) of a stored [width] × [height] image in upright rows of [stride]. */
    internal fun getUprightIndex(x: Int, y: Int, width: Int, height: Int, stride: Int): Int {
        val flippedX = if (flipsX) width - 1 - x else x
        val flippedY = if (flipsY) height - 1 - y else y
        return if (isTransposed) flippedX * stride + flippedY else flippedY * stride + flippedX
    }

    /** Returns the values of an `android.graphics.Matrix` from upright points to a stored [width] × [height] image. */
    fun createUprightToStoredMatrix(width: Int, height: Int): FloatArray {
        val matrix = FloatArray(9)
        matrix[if (isTransposed) 1 else 0] = if (flipsX) -1f else 1f
        matrix[if (isTransposed) 3 else 4] = if (flipsY) -1f else 1f
        if (flipsX) matrix[2] = width.toFloat()
        if (flipsY) matrix[5] = height.toFloat()
        matrix[8] = 1f
        return matrix
    }

    companion object {
        /** Cameras write 0 for "unknown", which is treated as upright. */
        fun fromExif(value: Int): Orientation = entries.getOrElse(value - 1) { UPRIGHT }

        /** [degrees] is the clockwise rotation that makes the image upright, as in CameraX's `rotationDegrees`. */
        fun fromRotation(degrees: Int): Orientation =
            when (degrees.mod(360)) {
                0 -> UPRIGHT
                90 -> ROTATE_90
                180 -> ROTATE_180
                270 -> ROTATE_270
                else -> throw TumambaException("degrees must be a multiple of 90, but is $degrees.")
            }
    }
}
