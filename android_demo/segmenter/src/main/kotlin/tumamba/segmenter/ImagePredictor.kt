package tumamba.segmenter

import android.content.Context
import android.graphics.Bitmap
import android.os.Build
import tumamba.core.Classification
import tumamba.core.Orientation
import tumamba.core.Pixels
import tumamba.core.Prediction
import tumamba.core.Predictor
import tumamba.core.Segmentation

/**
 * A [Predictor] for the bundle in `assets/tumamba`, on the runtime modules that the app depends on. Create one, keep
 * it, and call it off the main thread.
 *
 * `BitmapFactory` ignores EXIF, so pass an orientation with its bitmaps. `ImageDecoder`'s bitmaps are upright.
 */
open class ImagePredictor private constructor(precision: String?, useGpu: Boolean, application: Context) :
    Predictor({ openAssetBundle(application) }, { createRuntimes(application) }, precision, useGpu) {

    @JvmOverloads
    constructor(
        context: Context,
        precision: String? = null,
        useGpu: Boolean = true,
    ) : this(precision, useGpu, context.applicationContext)

    @JvmOverloads
    fun predict(bitmap: Bitmap, orientation: Orientation = Orientation.UPRIGHT): Prediction =
        predict(BitmapPixels(bitmap), orientation)

    @JvmOverloads
    fun segment(bitmap: Bitmap, orientation: Orientation = Orientation.UPRIGHT): Segmentation =
        segment(BitmapPixels(bitmap), orientation)

    @JvmOverloads
    fun classify(bitmap: Bitmap, orientation: Orientation = Orientation.UPRIGHT): Classification =
        classify(BitmapPixels(bitmap), orientation)
}

/** An [ImagePredictor] for a tongue bundle. */
class TongueSegmenter @JvmOverloads constructor(context: Context, precision: String? = null, useGpu: Boolean = true) :
    ImagePredictor(context, precision, useGpu)

/** Returns the foreground of the segmented [bitmap]: upright, cropped and transparent elsewhere. Null if empty. */
fun Segmentation.cutOut(bitmap: Bitmap): Bitmap? =
    cutOut(BitmapPixels(bitmap))?.let { Bitmap.createBitmap(it.argb, it.width, it.height, Bitmap.Config.ARGB_8888) }

private class BitmapPixels(source: Bitmap) : Pixels {
    // Image loaders return HARDWARE bitmaps, on which getPixels throws.
    private val bitmap: Bitmap =
        if (Build.VERSION.SDK_INT >= 26 && source.config == Bitmap.Config.HARDWARE) {
            source.copy(Bitmap.Config.ARGB_8888, false)
        } else {
            source
        }
    override val width = bitmap.width
    override val height = bitmap.height

    override fun readRow(y: Int, destination: IntArray) = bitmap.getPixels(destination, 0, width, 0, y, width, 1)
}
