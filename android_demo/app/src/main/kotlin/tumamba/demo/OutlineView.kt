package tumamba.demo

import android.content.Context
import android.graphics.Bitmap
import android.graphics.Canvas
import android.graphics.Color
import android.graphics.Matrix
import android.graphics.Paint
import android.graphics.RectF
import android.util.AttributeSet
import android.view.View
import tumamba.core.Outline
import tumamba.core.Prediction
import tumamba.core.Segmentation

/** Draws a segmentation's outline over the camera preview or a photo. */
class OutlineView(context: Context, attributes: AttributeSet?) : View(context, attributes) {
    private val outline = Outline()
    private var photo: Bitmap? = null
    private val imageToView = Matrix()
    private val photoPaint = Paint(Paint.FILTER_BITMAP_FLAG)
    private val linePaint =
        Paint(Paint.ANTI_ALIAS_FLAG).apply {
            color = Color.GREEN
            strokeCap = Paint.Cap.ROUND
        }

    fun showFrame(prediction: Prediction, frameToView: Matrix) {
        photo = null
        updateOutline(prediction)
        imageToView.set(frameToView)
        invalidate()
    }

    fun showPhoto(bitmap: Bitmap, prediction: Prediction) {
        photo = bitmap
        updateOutline(prediction)
        fitPhoto()
        invalidate()
    }

    fun clear() {
        photo = null
        outline.clear()
        invalidate()
    }

    override fun onSizeChanged(width: Int, height: Int, oldWidth: Int, oldHeight: Int) = fitPhoto()

    private fun updateOutline(prediction: Prediction) {
        if (prediction is Segmentation) prediction.outline(outline) else outline.clear()
    }

    private fun fitPhoto() {
        val bitmap = photo ?: return
        val source = RectF(0f, 0f, bitmap.width.toFloat(), bitmap.height.toFloat())
        imageToView.setRectToRect(source, RectF(0f, 0f, width.toFloat(), height.toFloat()), Matrix.ScaleToFit.CENTER)
    }

    override fun onDraw(canvas: Canvas) {
        val saveCount = canvas.save()
        canvas.concat(imageToView)
        photo?.let {
            canvas.drawColor(Color.BLACK)
            canvas.drawBitmap(it, 0f, 0f, photoPaint)
        }
        if (outline.size > 0) {
            linePaint.strokeWidth = 3 * resources.displayMetrics.density / imageToView.mapRadius(1f)
            canvas.drawLines(outline.points, 0, outline.size, linePaint)
        }
        canvas.restoreToCount(saveCount)
    }
}
